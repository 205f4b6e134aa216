"""What counts as work: the tests, and their thresholds, for the change in a thread's counters between two samples.

A "share" is of one core, over the window between the samples. A "burst" is the mean time for which a thread ran each
time that it woke.
"""

from collections.abc import Mapping
from typing import NamedTuple

from whyhang.collect.counters import Counters
from whyhang.collect.housekeeping import BULK_BYTES_PER_S
from whyhang.model import Thread

BUSY_SHARE = 0.3
"""A thread that runs this much computes, however short its bursts are."""


class _Load(NamedTuple):
    """A least share and a least burst, which a thread must both reach."""

    share: float
    burst_s: float

    def is_reached(self, share: float, burst_s: float) -> bool:
        return share >= self.share and burst_s >= self.burst_s


# A poller runs too, but only for as long as one check takes. So the less a thread runs, the longer its bursts must be.
_LIGHT_LOAD = _Load(share=0.015, burst_s=0.004)
_MEDIUM_LOAD = _Load(share=0.1, burst_s=0.0005)
_TRAINER_LOAD = _Load(share=0.001, burst_s=0.001)
"""The main or training thread gets the benefit of the doubt: to take its work for polling could stop a healthy job."""
_CHILDREN_SHARE = 0.05
"""Short-lived children that ran this much computed. A loop that polls with a command reaps children too."""

_BULK_MIN_BYTES = 1024
_BULK_BYTES_PER_CALL = 256
"""Reads and writes are bulk if they reach both of these. A status file, a wake-up or a heartbeat takes a few bytes."""
_STREAM_BYTES_PER_S = 64_000
"""At this rate I/O is work whatever the size of its calls, which for a reaped child is not known."""
_FILE_BYTES_PER_CALL = 128
"""A file's position is the whole process's. It is credited only to a thread whose own calls were this large."""
_ANY_SOCKET_BYTES_PER_S = 2048
"""Traffic on sockets that a thread is not seen to wait on counts from this rate, which leaves out keep-alives."""
_MAPPED_BYTES = 256_000
"""Newly touched pages of mapped files count from this size. Running code for the first time touches a few too."""
_PAGE_BYTES = 4096
"""A major fault reads at least one page."""


class FileTraffic(NamedTuple):
    """How far the positions of a process's open files have moved between two samples."""

    log_bytes: int
    data_bytes: int


def is_main_or_trainer(thread: Thread) -> bool:
    return thread.main or thread.trains


def has_computed(thread: Thread, change: Counters, window_s: float) -> bool:
    """Whether a thread ran more, or in longer bursts, than one that only polls."""
    share = change.running_s / window_s
    burst_s = change.running_s / max(change.wakeups, 1)
    if is_main_or_trainer(thread):
        if _TRAINER_LOAD.is_reached(share, burst_s):
            return True
        if change.wakeups and change.children_s >= _CHILDREN_SHARE * window_s:
            return True
    if share >= BUSY_SHARE or _LIGHT_LOAD.is_reached(share, burst_s):
        return True
    # On a crowded machine a thread gets less of a core than it asks for, and that makes its work no less real.
    wanted_share = (change.running_s + change.runnable_s) / window_s
    return _MEDIUM_LOAD.is_reached(wanted_share, burst_s)


def data_moved(
    thread: Thread, change: Counters, *, window_s: float, files: FileTraffic, socket_bytes: Mapping[str, int]
) -> int:
    """Return the bytes that count as a thread's work. Log lines, heartbeats and polled status files do not.

    The measures overlap, so this is the largest of them and not their sum.
    """
    return max(
        _through_reads_and_writes(thread, change, window_s=window_s, files=files),
        _through_sockets(thread, change, window_s=window_s, socket_bytes=socket_bytes),
        _through_mapped_files(thread, change),
        _through_children(change, window_s),
    )


def _has_run(change: Counters) -> bool:
    return change.wakeups > 0 or change.running_s > 0


def _through_reads_and_writes(thread: Thread, change: Counters, *, window_s: float, files: FileTraffic) -> int:
    own_bytes = max(change.io_bytes - files.log_bytes, 0)
    in_large_calls = own_bytes >= _BULK_MIN_BYTES and own_bytes >= _BULK_BYTES_PER_CALL * change.io_calls
    is_a_stream = own_bytes >= _STREAM_BYTES_PER_S * window_s
    call = thread.syscall
    waits_in_io = call is not None and call.kind in ("read", "write", "disk") and bool(call.files)
    moved = 0
    if in_large_calls or is_a_stream or waits_in_io:
        moved = own_bytes

    may_have_moved_the_files = own_bytes >= _FILE_BYTES_PER_CALL * max(change.io_calls, 1)
    is_inside_one_long_call = waits_in_io and not own_bytes  # The kernel counts its bytes only when it returns.
    if _has_run(change) and (may_have_moved_the_files or is_inside_one_long_call):
        moved = max(moved, files.data_bytes)
    return moved


def _through_sockets(thread: Thread, change: Counters, *, window_s: float, socket_bytes: Mapping[str, int]) -> int:
    awaited = thread.syscall.files if thread.syscall else ()
    on_awaited_sockets = sum(socket_bytes.get(name, 0) for name in awaited)
    if thread.native:  # A library's own thread carries its heartbeats too.
        return on_awaited_sockets if on_awaited_sockets >= BULK_BYTES_PER_S * window_s else 0
    on_any_socket = sum(socket_bytes.values())
    if _has_run(change) and on_any_socket >= _ANY_SOCKET_BYTES_PER_S * max(window_s, 1):
        return max(on_awaited_sockets, on_any_socket)
    return on_awaited_sockets


def _through_mapped_files(thread: Thread, change: Counters) -> int:
    faulted_in = change.major_faults * _PAGE_BYTES
    if _has_run(change) and not thread.native and change.mapped_bytes >= _MAPPED_BYTES:
        return max(faulted_in, change.mapped_bytes)
    return faulted_in


def _through_children(change: Counters, window_s: float) -> int:
    return change.children_bytes if change.children_bytes >= _STREAM_BYTES_PER_S * window_s else 0
