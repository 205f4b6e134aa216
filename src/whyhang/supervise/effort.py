"""Whether a process that was asked to end is still saving something. It goes by procfs alone, and never pauses one."""

import enum
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from whyhang.collect import procfs
from whyhang.collect.housekeeping import BULK_BYTES_PER_S, is_log_while_saving
from whyhang.collect.sockets import Socket, read_sockets

BUSY_SHARE = 0.15
"""The share of one core from which a process counts as computing. Idle pollers stay below it."""
_PSEUDO_FILE = re.compile(r"/(proc|sys|dev(?!/shm))/")


class Effort(enum.IntEnum):
    NONE = 0
    UNCLEAR = 1
    """The process computes, reads or waits for a disk. So does a checkpoint, and so does a spin or a dead mount."""
    SAVING = 2
    """The process fills a file, or exchanges data in bulk with something outside the job."""


class WrittenFile(NamedTuple):
    """A file that is open for writing."""

    position: int
    appends: bool
    is_log: bool
    may_be_log: bool
    """The file takes what a process prints. That is a checkpoint only if it comes in bulk, as from `tar` or `gzip`."""


class _Counters(NamedTuple):
    """What one process has done since it started."""

    time: float
    cpu_s: float
    read_bytes: int
    written_bytes: int
    stored_bytes: int
    """Bytes made dirty for a disk or a network file system. Pipes and terminals add none."""
    files: dict[str, WrittenFile]
    socket_bytes: dict[str, int]
    """Bytes moved through each socket that leads out of the job."""


def files_being_written(pid: int) -> dict[str, WrittenFile]:
    """Return the files that a process has open for writing. It asks no file system, so a dead mount cannot block it."""
    descriptors = procfs.descriptors(pid)
    our_stdin = procfs.link("/proc/self/fd/0")
    our_outputs = (procfs.link("/proc/self/fd/1"), procfs.link("/proc/self/fd/2"))
    its_stdin = descriptors.get(0, "")
    its_outputs = (descriptors.get(1), descriptors.get(2))
    is_a_filter = its_stdin.startswith("pipe:") and its_stdin != our_stdin  # As `tee` is.
    files = {}
    for fd, name in descriptors.items():
        if not name.startswith("/") or _PSEUDO_FILE.match(name):
            continue
        info = procfs.descriptor_info(pid, fd)
        if info.flags is None or not info.flags & (os.O_WRONLY | os.O_RDWR):
            continue
        files[name] = WrittenFile(
            position=info.position,
            appends=bool(info.flags & os.O_APPEND),
            is_log=name in our_outputs or is_log_while_saving(name),
            may_be_log=is_a_filter or name in its_outputs,
        )
    return files


class EffortMeter:
    """Compares each process with how it was at the last call."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, int], _Counters] = {}
        """The last counters, by pid and start time."""
        self._earlier_files: set[str] = set()

    def set_earlier_files(self, files: set[str]) -> None:
        """Name the files that were open before anyone asked for a checkpoint. A trickle there may be housekeeping."""
        self._earlier_files = files

    def measure(self, processes: Sequence[procfs.Stat]) -> dict[int, Effort]:
        """Return each process's effort, by pid. Pass the whole job: traffic within the job saves nothing."""
        open_by_pid = {entry.pid: set(procfs.descriptors(entry.pid).values()) for entry in processes}
        open_in_the_job = set().union(*open_by_pid.values())
        outward = {name: socket for name, socket in read_sockets().items() if socket.peer not in open_in_the_job}
        counters = {}
        efforts = {}
        for entry in processes:
            key = (entry.pid, entry.started)
            sockets = {name: outward[name] for name in open_by_pid[entry.pid] if name in outward}
            counters[key] = _read_counters(entry, sockets)
            effort = Effort.NONE
            if key in self._last:
                effort = self._effort_between(self._last[key], counters[key])
            if effort == Effort.NONE and _waits_for_a_disk(entry.pid):
                effort = Effort.UNCLEAR
            efforts[entry.pid] = effort
        self._last = counters
        return efforts

    def _effort_between(self, before: _Counters, now: _Counters) -> Effort:
        window_s = now.time - before.time
        bulk_bytes = BULK_BYTES_PER_S * window_s
        effort_in_files, logged_bytes = self._effort_in_open_files(before, now, bulk_bytes)

        # This also sees files that were opened and closed between two measurements.
        unlogged_bytes = now.written_bytes - before.written_bytes - logged_bytes
        stored_bytes = min(now.stored_bytes - before.stored_bytes, unlogged_bytes)
        sent_bytes = sum(total - before.socket_bytes.get(name, 0) for name, total in now.socket_bytes.items())
        if max(stored_bytes, sent_bytes) >= bulk_bytes:
            return Effort.SAVING

        reads = now.read_bytes - before.read_bytes >= bulk_bytes
        computes = now.cpu_s - before.cpu_s >= BUSY_SHARE * window_s
        if stored_bytes > 0 or reads or computes:
            return max(effort_in_files, Effort.UNCLEAR)
        return effort_in_files

    def _effort_in_open_files(self, before: _Counters, now: _Counters, bulk_bytes: float) -> tuple[Effort, int]:
        """Return the effort that the growth of open files shows, and how many bytes went to logs."""
        effort = Effort.NONE
        logged_bytes = 0
        for name, file in now.files.items():
            earlier_position = before.files[name].position if name in before.files else 0
            growth = max(file.position - earlier_position, 0)
            is_a_trickle = growth < bulk_bytes
            was_open_earlier = name in self._earlier_files
            is_like_a_log = file.may_be_log or (was_open_earlier and file.appends)
            if file.is_log or (is_a_trickle and is_like_a_log):
                logged_bytes += growth
            elif growth and was_open_earlier and is_a_trickle:
                effort = max(effort, Effort.UNCLEAR)
            elif growth:
                effort = Effort.SAVING
        return effort, logged_bytes


def _read_counters(entry: procfs.Stat, sockets: Mapping[str, Socket]) -> _Counters:
    io = procfs.io_counters(entry.pid)
    return _Counters(
        time=time.monotonic(),
        cpu_s=entry.own_cpu_s + entry.children_cpu_s,
        read_bytes=io.read_bytes,
        written_bytes=io.written_bytes,
        stored_bytes=io.stored_bytes,
        files=files_being_written(entry.pid),
        socket_bytes={name: socket.moved for name, socket in sockets.items()},
    )


def _waits_for_a_disk(pid: int) -> bool:
    """Whether a thread is in an uninterruptible sleep. A long `fsync` moves no counter."""
    return any(thread.state == "D" for thread in procfs.threads(pid).values())
