"""Whether a process that was asked to end is still saving something. It goes by procfs alone, and never pauses one."""

import enum
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from whyhang.collect import procfs
from whyhang.collect.sockets import Socket, read_sockets

_LOG_NAME = re.compile(r"\.(log|jsonl|csv|wandb)$|tfevents|heartbeat", re.I)
_BULK_BYTES_PER_S = 16_000
"""More than heartbeats, metrics and progress bars come to."""
_BUSY_SHARE = 0.15
"""Of one core. Idle pollers stay below it."""


class Effort(enum.IntEnum):
    NONE = 0
    UNCLEAR = 1
    """It computes, reads or waits for a disk. So does a checkpoint, and so does a spin or a dead mount."""
    SAVING = 2
    """It fills a file, or exchanges data in bulk with something outside the job."""


class OpenFile(NamedTuple):
    """One that is open for writing."""

    position: int
    appends: bool
    is_log: bool
    may_be_log: bool
    """It takes what a process prints. That is a checkpoint only if it comes in bulk, as from `tar` or `gzip`."""


class _Reading(NamedTuple):
    time: float
    cpu_s: float
    read: int
    written: int
    stored: int
    """Bytes made dirty for a disk or a network file system. Pipes and terminals add none."""
    files: dict[str, OpenFile]
    sockets: dict[str, int]


def files_being_written(pid: int) -> dict[str, OpenFile]:
    """It asks no file system, so a dead mount cannot block it."""
    descriptors = procfs.descriptors(pid)
    our_input, *our_outputs = (procfs.link(f"/proc/self/fd/{fd}") for fd in (0, 1, 2))
    source = descriptors.get(0, "")
    is_a_filter = source.startswith("pipe:") and source != our_input  # As `tee` is.
    files = {}
    for fd, name in descriptors.items():
        if not name.startswith("/") or re.match(r"/(proc|sys|dev(?!/shm))/", name):
            continue
        info = procfs.fields(f"/proc/{pid}/fdinfo/{fd}")
        flags = int(info.get("flags", "0"), 8)
        if flags & (os.O_WRONLY | os.O_RDWR):
            is_log = name in our_outputs or bool(_LOG_NAME.search(os.path.basename(name)))
            is_printed = is_a_filter or name in (descriptors.get(1), descriptors.get(2))
            files[name] = OpenFile(int(info.get("pos", 0)), bool(flags & os.O_APPEND), is_log, is_printed)
    return files


class EffortMeter:
    """Compares each process with how it was at the last call."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, int], _Reading] = {}
        self._earlier_files: set[str] = set()

    def doubt(self, files: set[str]) -> None:
        """These were open before anyone asked for a checkpoint, so a trickle into one may be housekeeping."""
        self._earlier_files = files

    def measure(self, processes: Sequence[procfs.Stat]) -> dict[int, Effort]:
        """By pid. Give it the whole job: traffic within the job saves nothing."""
        held = {entry.pid: set(procfs.descriptors(entry.pid).values()) for entry in processes}
        inside = set().union(*held.values())
        outward = {name: socket for name, socket in read_sockets().items() if socket.peer not in inside}
        readings, efforts = {}, {}
        for entry in processes:
            key = entry.pid, entry.started
            readings[key] = now = _read(entry, {name: outward[name] for name in held[entry.pid] & outward.keys()})
            effort = self._between(self._last[key], now) if key in self._last else Effort.NONE
            efforts[entry.pid] = effort or (Effort.UNCLEAR if _waits_for_a_disk(entry.pid) else Effort.NONE)
        self._last = readings
        return efforts

    def _between(self, before: _Reading, now: _Reading) -> Effort:
        window_s = now.time - before.time
        bulk = _BULK_BYTES_PER_S * window_s
        efforts, logged = [Effort.NONE], 0
        for name, file in now.files.items():
            growth = max(file.position - (before.files[name].position if name in before.files else 0), 0)
            is_earlier = name in self._earlier_files
            if file.is_log or (growth < bulk and (file.may_be_log or (is_earlier and file.appends))):
                logged += growth
            elif growth:
                efforts.append(Effort.UNCLEAR if is_earlier and growth < bulk else Effort.SAVING)
        # This also sees files that were opened and closed between two readings.
        stored = min(now.stored - before.stored, now.written - before.written - logged)
        sent = sum(total - before.sockets.get(name, 0) for name, total in now.sockets.items())
        if max(stored, sent) >= bulk:
            efforts.append(Effort.SAVING)
        if stored > 0 or now.read - before.read >= bulk or now.cpu_s - before.cpu_s >= _BUSY_SHARE * window_s:
            efforts.append(Effort.UNCLEAR)
        return max(efforts)


def _read(entry: procfs.Stat, sockets: Mapping[str, Socket]) -> _Reading:
    io = procfs.fields(f"/proc/{entry.pid}/io")
    read, written, stored = (int(io.get(name, 0)) for name in ("rchar", "wchar", "write_bytes"))
    cpu_s = (entry.own_ticks + entry.children_ticks) / os.sysconf("SC_CLK_TCK")
    totals = {name: socket.moved for name, socket in sockets.items()}
    return _Reading(time.monotonic(), cpu_s, read, written, stored, files_being_written(entry.pid), totals)


def _waits_for_a_disk(pid: int) -> bool:
    """A long `fsync` moves no counter."""
    threads = (procfs.stat(pid, tid) for tid in procfs.listing(f"/proc/{pid}/task"))
    return any(thread and thread.state == "D" for thread in threads)
