"""NCCL's line for each collective, taken out of a long log before it is read.

These lines can be nine tenths of a log. Only each communicator's count and its last few calls are of use.
"""

import functools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

RECENT_CALLS = 64
"""So many of a communicator's last calls are kept, to compare the ranks by."""
MAX_COMMUNICATORS = 20_000
"""Enough for one in each of 16,384 ranks."""
OPERATIONS = "AllReduce|AllGather|ReduceScatter|Broadcast|Reduce|AlltoAll|Gather|Scatter"
"""A pattern for the collectives, as NCCL spells them."""

# The groups are: the whole match, the collective (none for a send or a receive), opCount, count, datatype and comm.
_CALL = re.compile(
    rb"(NCCL INFO (?:(%b)|Send|Recv): opCount ([0-9a-f]{1,16}) sendbuff \S{1,20} recvbuff \S{1,20} count (\d{1,20})"
    rb" datatype (\d{1,20}) op \d{1,10} root \d{1,6} comm (0x[0-9a-f]{1,16})(?: \[nranks=\d{1,20}\])? stream \S{1,18})"
    % OPERATIONS.encode()
)
_PARTS_OF_A_CALL = 1 + _CALL.groups
"""`re.split` gives the text before each match, and then its groups."""
_SET_UP = re.compile(rb"comm 0x\w{1,16} rank \d{1,9} nr")
_HOST_AND_PID = re.compile(rb"[\w.-]{0,64}:\d{1,9}(?=:\d{1,9}$)")
_MAX_NCCL_LABEL_BYTES = 100
"""Room for `host:pid:tid [device]`."""
_MAX_LABELS_BYTES = 400
"""Room for all the labels in front of a line."""

RecentCalls = deque[tuple[bytes, int]]
"""Pairs of a `call_entry` and the number of its line. They are plain tuples because a log has millions."""


def new_recent_calls() -> RecentCalls:
    return deque(maxlen=RECENT_CALLS)


@functools.lru_cache(maxsize=1 << 12)
def call_entry(op: bytes, count: bytes, datatype: bytes) -> bytes:
    """Return a call as `op:count:datatype`. Equal calls share one object."""
    return b":".join((op, count, datatype))


@dataclass(slots=True)
class CallRun:
    """Calls of one communicator that follow each other."""

    first_op_count: int
    calls: int = 0
    counted: bool = True
    """Whether opCount has risen by one each time. In some releases it stays 0, or counts launches."""
    recent: RecentCalls = field(default_factory=new_recent_calls)
    before_last: bytes = b""
    """The text in front of the last call, which ends with its labels."""
    last: bytes = b""
    """The text of the last call."""


class _Stretch(NamedTuple):
    """A part of a log in which the communicators have no lines but their calls."""

    first_line: int
    runs: dict[tuple[bytes, bytes], CallRun]
    """The runs, by process and communicator."""


class CallLines:
    """The calls that were taken out of one file, until its parser has read the lines before them."""

    def __init__(self) -> None:
        self._stretches: deque[_Stretch] = deque()
        self._last_is_open = False

    def sift(self, block: bytes, first_line: int) -> bytes:
        """Return the block without its calls, and with as many lines.

        A block that has a call in another shape, or a communicator's set-up, is left whole for the parser.
        """
        parts = _CALL.split(block) if b"opCount" in block else [block]
        between_calls = parts[::_PARTS_OF_A_CALL]
        rest = b"".join(between_calls)
        processes = [_process_before(text) for text in between_calls[:-1]]

        is_full = self._last_is_open and len(self._stretches[-1].runs) > MAX_COMMUNICATORS
        if is_full or b"opCount" in rest or _SET_UP.search(rest) or None in processes:
            self._last_is_open = False
            return block
        if processes:
            if not self._last_is_open:
                self._stretches.append(_Stretch(first_line, {}))
                self._last_is_open = True
            self._count_calls(parts, processes, first_line)
        return rest

    def _count_calls(self, parts: list[bytes], processes: list[bytes | None], line: int) -> None:
        runs = self._stretches[-1].runs
        columns = [parts[index::_PARTS_OF_A_CALL] for index in range(_PARTS_OF_A_CALL)]
        for process, before, whole, op, op_count_hex, count, datatype, comm in zip(processes, *columns, strict=False):
            line += before.count(b"\n")
            if not op or not process:
                continue
            op_count = int(op_count_hex, 16)
            run = runs.get((process, comm))
            if run is None:
                run = CallRun(op_count)
                runs[process, comm] = run
            if op_count != run.first_op_count + run.calls:
                run.counted = False
            run.calls += 1
            run.before_last = before[-_MAX_LABELS_BYTES:]
            run.last = whole
            run.recent.append((call_entry(op, count, datatype), line))

    def take_runs_before(self, line: float) -> Iterator[CallRun]:
        """Remove and yield the runs that begin before a line, in the order of the log."""
        while self._stretches and self._stretches[0].first_line < line:
            stretch = self._stretches.popleft()
            if not self._stretches:
                self._last_is_open = False
            yield from stretch.runs.values()


def _process_before(text: bytes) -> bytes | None:
    """Return `host:pid` from a text that ends with NCCL's label, `host:pid:tid [device]`."""
    words = text[-_MAX_NCCL_LABEL_BYTES:].rsplit(None, 2)
    if len(words) < 2:
        return None
    return _without_thread(words[-2])


@functools.lru_cache(maxsize=1 << 16)
def _without_thread(label: bytes) -> bytes | None:
    """Return `host:pid` from `host:pid:tid`, since several threads call on one communicator."""
    found = _HOST_AND_PID.search(label)
    return found[0] if found else None
