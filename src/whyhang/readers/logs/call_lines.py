"""NCCL's line for each collective, taken out of a long log before it is read.

They can be nine tenths of it. Only each communicator's count and its last few are of use.
"""

import functools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

RECENT_CALLS = 64
MAX_COMMUNICATORS = 20_000
OPERATIONS = "AllReduce|AllGather|ReduceScatter|Broadcast|Reduce|AlltoAll|Gather|Scatter"
_CALL = re.compile(
    rb"(NCCL INFO (?:(%b)|Send|Recv): opCount ([0-9a-f]{1,16}) sendbuff \S{1,20} recvbuff \S{1,20} count (\d{1,20})"
    rb" datatype (\d{1,20}) op \d{1,10} root \d{1,6} comm (0x[0-9a-f]{1,16})(?: \[nranks=\d{1,20}\])? stream \S{1,18})"
    % OPERATIONS.encode()
)
_SET_UP = re.compile(rb"comm 0x\w{1,16} rank \d{1,9} nr")
_WRITER = re.compile(rb"[\w.-]{0,64}:\d{1,9}(?=:\d{1,9}$)")
_MAX_LABELS_BYTES = 400


@dataclass(slots=True)
class Run:
    """Calls of one communicator that follow each other."""

    first_number: int
    """Their opCount."""
    calls: int = 0
    counted: bool = True
    """It has risen by one each time. In some releases it stays 0, or counts launches."""
    recent: deque[tuple[bytes, int]] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))
    """Each as `op:count:datatype`, with its line."""
    last: tuple[bytes, bytes] = (b"", b"")
    """What stands before the last, and the last itself."""


@functools.lru_cache(maxsize=1 << 16)
def _process(label: bytes) -> bytes | None:
    """Of `host:pid:tid`. Several threads call on one communicator."""
    found = _WRITER.search(label)
    return found and found[0]


class CallLines:
    def __init__(self) -> None:
        self._stretches: deque[tuple[int, dict[tuple[bytes, bytes], Run]]] = deque()
        """Each with its first line. No other line of a communicator lies within one."""
        self._is_open = False

    def sift(self, block: bytes, line: int) -> bytes:
        """The block without them, and with as many lines. One with any in another shape is left to the reader."""
        parts = _CALL.split(block) if b"opCount" in block else [block]
        pieces = parts[::7]
        rest = b"".join(pieces)
        labels = (piece[-100:].rsplit(None, 2) for piece in pieces[:-1])
        processes = [_process(label[-2]) if label[1:] else None for label in labels]
        is_full = self._is_open and len(self._stretches[-1][1]) > MAX_COMMUNICATORS
        if is_full or b"opCount" in rest or _SET_UP.search(rest) or None in processes:
            self._is_open = False
            return block
        if processes and not self._is_open:
            self._stretches.append((line, {}))
            self._is_open = True
        runs = self._stretches[-1][1] if processes else {}
        found = zip(*[iter(parts)] * 7, strict=False)
        for process, (before, whole, op, number, count, datatype, comm) in zip(processes, found, strict=True):
            line += before.count(b"\n")
            if op and process:
                if (run := runs.get((process, comm))) is None:
                    run = runs[process, comm] = Run(int(number, 16))
                run.counted = run.counted and int(number, 16) == run.first_number + run.calls
                run.calls, run.last = run.calls + 1, (before[-_MAX_LABELS_BYTES:], whole)
                run.recent.append((call_entry(op, count, datatype), line))
        return rest

    def runs_before(self, line: float) -> Iterator[Run]:
        """Takes them, in the order of the log."""
        while self._stretches and self._stretches[0][0] < line:
            self._is_open &= len(self._stretches) > 1
            yield from self._stretches.popleft()[1].values()


@functools.lru_cache(maxsize=1 << 12)
def call_entry(op: bytes, count: bytes, datatype: bytes) -> bytes:
    return b":".join((op, count, datatype))
