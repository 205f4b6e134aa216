"""The last calls, written before each is made, where the supervisor can read them at any time.

So it can compare the ranks of a running job without a dump. They also outlive a process that a signal ends. Gloo aborts
a rank as soon as it receives too much, and the launcher then ends the others. Neither runs any Python, and a signal
handler would change how the job dies. On NCCL the same mistake hangs, which leaves time for a snapshot.

The memory is a part of the supervisor's memfd. That is sealed against shrinking, and the part is allocated before it
is mapped, so that unlike a mapped file it cannot raise SIGBUS. `collect/journals.py` reads it.
"""

import ctypes
import fcntl
import itertools
import json
import mmap
import os
import threading
import time
from types import CodeType, FrameType
from typing import Any, Dict, List, Optional, Set, Tuple

from .call_stacks import Stack, stack_from
from .journal_layout import LOCATION, PART_BYTES, RECORD, RING, ROWS_AT, memfd_name
from .state import FOLDER, STATE, frames_from

_write_record = RECORD.pack_into
_RECORD_BYTES = RECORD.size
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2
_SAVE_EVERY_S = 0.5
"""How often the job's thread saves errors that change nothing in the order of its calls."""

Operation = Tuple[str, Optional[Tuple[int, ...]], Optional[str]]
"""An operation's name, and the shape and type of its tensor."""


class Series:
    """Calls that are numbered together: the collectives of a group's backend, or the transfers on one route."""

    __slots__ = ("backend", "count", "name")

    def __init__(self, name: str, backend: str) -> None:
        self.name = name
        self.backend = backend
        self.count = 0

    def withdraw(self) -> None:
        """Give the number of the last call, which was not made after all, to the next."""
        self.count = max(self.count - 1, 0)


def _map_our_part() -> Optional[memoryview]:
    """Return this process's part of the memfd, or None if it is out of reach, as for a job that has changed its user.

    Python's `mmap` would keep a descriptor, and programs close and reuse those that they do not know.
    """
    offset = os.getpid() * PART_BYTES
    try:
        with open(os.path.join(FOLDER, LOCATION)) as stream:
            path = stream.read()
        # If the supervisor is gone, its pid may be a stranger's.
        if os.readlink(path) != f"/memfd:{memfd_name(FOLDER)} (deleted)":
            return None
        with open(path, "r+b", buffering=0) as memfd:
            is_sealed = fcntl.fcntl(memfd, _F_GET_SEALS) & _F_SEAL_SHRINK
            if not is_sealed or os.fstat(memfd.fileno()).st_size < offset + PART_BYTES:
                return None
            os.posix_fallocate(memfd.fileno(), offset, PART_BYTES)
            address = _mmap(memfd.fileno(), offset)
    except OSError as error:
        if error.errno is None:  # Not the system's: the job's alarm handler has raised TimeoutError.
            raise
        return None
    return None if address == -1 else memoryview((ctypes.c_char * PART_BYTES).from_address(address)).cast("B")


def _mmap(descriptor: int, offset: int) -> int:
    function = ctypes.CDLL(None).mmap
    function.restype = ctypes.c_ssize_t
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    return int(function(None, PART_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset))


class Journal:
    """The journal of one process since it last called `init_process_group`."""

    def __init__(self) -> None:
        self._pid: Optional[int] = None
        """The process that `_memory` was mapped for."""
        self._memory: Any = None
        self._beginnings = 0
        self.reset()

    def reset(self) -> None:
        if self._pid != os.getpid():  # A forked child must leave its parent's part alone.
            self._pid = None
            self._memory = None
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._series: Dict[str, Series] = {}
        self._saved_at = 0.0
        self._last_row = 0
        self._forget_rows()

    def _forget_rows(self) -> None:
        self._rows: Dict[Any, int] = {}
        self._rows_of_sites: Dict[int, int] = {}
        """The row of each call, by a hash of its series, its operation and its stack."""
        self._stacks: Dict[int, Tuple[int, Stack, List[CodeType]]] = {}
        """Each stack's row, by its `id`. The stack and its code objects are kept, so that no others get their `id`s."""
        self._stack_rows: Dict[int, int] = {}
        """The row of each call's stack, by the call's row."""
        self._successions: Set[Tuple[int, int]] = set()
        """The rows of the stacks that have followed each other while something was unsaved."""
        self._end = 0
        """The offset at which the rows end, or 0 if the memory has yet to be cleared."""

    def series(self, name: str, backend: str = "gloo") -> Series:
        """Return the series of this name. A group that is made again under its name goes on counting."""
        if name not in self._series:
            self._series[name] = Series(name, backend)
        return self._series[name]

    def add(
        self,
        series: Series,
        operation: Operation,
        caller: Optional[FrameType],
        torch_seq: Optional[int] = 0,
        stack: Stack = (),
    ) -> None:
        """Write down a call that is about to be made, from the frame `caller` or else from a `stack` that is known.

        A `torch_seq` of None says that torch's number is ours. In a training step this runs with cold caches, where
        each function costs microseconds. So it repeats the loop of `stack_from`, which it calls only for a new site.
        """
        site = hash((id(series), operation, id(stack)))
        frame = caller
        while frame is not None:
            site = hash((site, id(frame.f_code), frame.f_lasti))
            frame = frame.f_back
        row = self._rows_of_sites.get(site) or self._add_site(site, series, operation, caller, stack)
        if row is None:
            return
        seq = series.count = series.count + 1
        if torch_seq is None:
            torch_seq = seq
        number = next(self._numbers)
        offset = number % RING * _RECORD_BYTES
        _write_record(self._memory, offset, row, seq, STATE.steps, STATE.batches, STATE.passes, torch_seq, number)
        if STATE.unsaved and series.backend == "gloo":
            self._save_errors(row)
        self._last_row = row

    def _save_errors(self, row: int) -> None:
        """Save what was caught since the last tick, since this call may be the last. Routine errors mostly wait."""
        succession = (self._stack_rows.get(self._last_row, 0), self._stack_rows.get(row, 0))
        if succession not in self._successions or time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            if len(self._successions) < RING:
                self._successions.add(succession)
            self._saved_at = time.monotonic()
            STATE.save()

    def _add_site(
        self, site: int, series: Series, operation: Operation, caller: Optional[FrameType], stack: Stack
    ) -> Optional[int]:
        """Return the row of a call that is new, or None if there is no journal."""
        with self._lock:
            if self._pid is None:
                self._pid = os.getpid()
                self._memory = _map_our_part()
            if self._memory is None:
                STATE.note_journal_stop("memory")
                return None
            if not self._end:
                self._clear()
            stack = stack or stack_from(caller)
            try:
                row = self._add_call(series, operation, caller, stack)
            except BufferError:
                self._clear()
                row = self._add_call(series, operation, caller, stack)
            self._rows_of_sites[site] = row
            return row

    def _clear(self) -> None:
        """Begin anew. The first row tells the journal from that of an earlier launch, or process, with this pid."""
        self._forget_rows()
        self._memory[:] = bytes(PART_BYTES)
        self._end = ROWS_AT
        self._add_row("came_at", STATE.came_at)
        self._beginnings += 1
        self._add_row("beginnings", self._beginnings)

    def _add_call(self, series: Series, operation: Operation, caller: Optional[FrameType], stack: Stack) -> int:
        if id(stack) not in self._stacks:
            places = [self._rows.get(place) or self._add_row(place, place) for place in stack]
            codes = [frame.f_code for frame in frames_from(caller)]
            self._stacks[id(stack)] = self._add_row(id(stack), places), stack, codes
        stack_row = self._stacks[id(stack)][0]
        call = (series.name, *operation, stack_row, series.backend)
        row = self._add_row(call, call)
        self._stack_rows[row] = stack_row
        return row

    def _add_row(self, key: Any, value: Any) -> int:
        """Append a row, and return its offset. Raise BufferError if there is no room."""
        data = json.dumps(value).encode() + b"\n"
        offset = self._end
        if offset + len(data) > PART_BYTES:
            raise BufferError("the journal is full")
        self._end = offset + len(data)
        self._memory[offset : offset + len(data)] = data
        self._rows[key] = offset
        return offset


JOURNAL = Journal()
