"""The kernel's running totals for a thread, and how far a process has come in its open files."""

import itertools
import os
import stat
from collections.abc import Collection, Mapping
from typing import NamedTuple

from whyhang.collect import procfs
from whyhang.model.debugging import suppressed

_MAX_FILES = 256
"""Bounds the time that one sample spends on a process with thousands of open files."""


class Counters(NamedTuple):
    """A thread's totals since it started, or the change in them between two samples."""

    running_s: float
    runnable_s: float
    """The time for which it was ready to run, and had no core."""
    wakeups: int
    io_bytes: int
    io_calls: int
    major_faults: int
    mapped_bytes: int
    """How much of its mapped files the process has touched."""
    children_s: float
    """The processor time of the children that the process has reaped."""
    children_bytes: int = 0
    """What the reaped children wrote."""

    def since(self, earlier: "Counters") -> "Counters":
        """Return the change in each counter."""
        return Counters._make(new - old for new, old in zip(self, earlier, strict=True))


def read_counters(pid: int, task: procfs.Stat, tid: int) -> Counters:
    times = procfs.scheduler_times(pid, tid)
    io = procfs.io_counters(pid, tid)
    status = procfs.fields(f"/proc/{pid}/task/{tid}/status")
    mapped_kib = sum(int(status.get(name, "0").split()[0]) for name in ("RssFile", "RssShmem"))
    return Counters(
        running_s=times.running_s or task.own_cpu_s,  # Some kernels and sandboxes keep no scheduler statistics.
        runnable_s=times.runnable_s,
        wakeups=int(status.get("voluntary_ctxt_switches", 0)),
        io_bytes=io.read_bytes + io.written_bytes,
        io_calls=io.calls,
        major_faults=task.major_faults,
        mapped_bytes=1024 * mapped_kib,
        children_s=task.children_cpu_s,
    )


def with_childrens_bytes(pid: int, counters: Counters) -> Counters:
    """Add what the reaped children wrote to the counters of a process that has one thread, such as a shell.

    Linux adds a reaped child's I/O to the process, not to the thread.
    """
    of_the_process = procfs.io_counters(pid).written_bytes
    of_the_thread = procfs.io_counters(pid, tid=pid).written_bytes
    return counters._replace(children_bytes=max(of_the_process - of_the_thread, 0))


def read_positions(pid: int, files: Mapping[int, str], being_written: Collection[str]) -> dict[str, int]:
    """Return how far each open file has been read or written, by its name.

    One long write moves only the file's size, so the size is added for the files that are `being_written`.
    """
    positions = {}
    for fd, name in itertools.islice(files.items(), _MAX_FILES):
        if not name.startswith("/") or name.startswith(("/dev/", "/proc/", "/sys/")):
            continue
        positions[name] = procfs.descriptor_info(pid, fd).position
        if name in being_written:
            with suppressed(OSError):
                status = os.stat(f"/proc/{pid}/fd/{fd}")
                if stat.S_ISREG(status.st_mode):
                    positions[name] += status.st_size
    return positions
