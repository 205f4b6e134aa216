"""Reading /proc. A process may end, or refuse us, at any moment: every function then returns an empty result."""

import logging
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from whyhang.model.debugging import suppressed
from whyhang.model.text import as_text

logger = logging.getLogger(__name__)

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x40
"""The flag of a process that was forked and has not called exec."""

# The fields of /proc/PID/stat as proc(5) names them, counted from the one after the process's name.
_STATE = 0
_PPID = 1
_FLAGS = 6
_MAJFLT = 9
_UTIME = 11
_STIME = 12
_CUTIME = 13
_CSTIME = 14
_STARTTIME = 19
_EXIT_CODE = 49


class Stat(NamedTuple):
    """The `stat` file of a process or a thread."""

    pid: int
    name: str
    state: str
    parent: int
    forked: bool
    major_faults: int
    started: int
    """The start time, in clock ticks since boot. With the pid, it names a process for good."""
    wait_status: int
    own_ticks: int
    children_ticks: int

    @property
    def ended(self) -> bool:
        return self.state in "ZX"

    @property
    def stopped(self) -> bool:
        """Whether a signal or a tracer has stopped it."""
        return self.state in "Tt"

    @property
    def own_cpu_s(self) -> float:
        return self.own_ticks / _TICKS_PER_S

    @property
    def children_cpu_s(self) -> float:
        """The processor time of the children that it has reaped."""
        return self.children_ticks / _TICKS_PER_S


class IoCounters(NamedTuple):
    """The `io` file of a process or a thread."""

    read_bytes: int
    written_bytes: int
    calls: int
    """The number of reads and writes."""
    stored_bytes: int
    """Bytes made dirty for a disk or a network file system. Pipes and terminals add none."""


class DescriptorInfo(NamedTuple):
    """The `fdinfo` file of a file descriptor."""

    position: int
    flags: int | None
    """The flags of `open`, or None if they could not be read."""


class SchedulerTimes(NamedTuple):
    """The `schedstat` file of a thread. Some kernels and sandboxes keep none, and both times are then zero."""

    running_s: float
    runnable_s: float
    """The time for which it was ready to run, and had no core."""


class Libraries(NamedTuple):
    """Which libraries a process has loaded."""

    python: bool
    torch: bool


def _log_failure(path: str, error: OSError) -> None:
    """Log a failed read. Processes and descriptors go away all the time, so a missing file is not logged."""
    if not isinstance(error, FileNotFoundError | ProcessLookupError):
        logger.debug("Cannot read %s: %s", path, error.strerror)


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as stream:
            return as_text(stream.read())
    except OSError as error:
        _log_failure(path, error)
        return ""


def link(path: str) -> str:
    """Return the target of a symbolic link."""
    try:
        return as_text(os.fsencode(os.readlink(path)))
    except OSError as error:
        _log_failure(path, error)
        return ""


def listing(path: str) -> list[int]:
    """Return the numbered entries of a folder: pids, tids or file descriptors."""
    try:
        return [int(name) for name in os.listdir(path) if name.isdigit()]
    except OSError as error:
        _log_failure(path, error)
        return []


def fields(path: str) -> dict[str, str]:
    """Read a file of `name: value` lines."""
    values = {}
    for line in read(path).splitlines():
        name, _, value = line.partition(":")
        values[name] = value.strip()
    return values


def _folder(pid: int, tid: int | None) -> str:
    return f"/proc/{pid}/task/{tid}" if tid else f"/proc/{pid}"


def stat(pid: int, tid: int | None = None) -> Stat | None:
    # The name stands in brackets, and may hold brackets and spaces itself.
    head, _, tail = read(f"{_folder(pid, tid)}/stat").rpartition(")")
    values = tail.split()
    if len(values) <= _STARTTIME:
        return None
    return Stat(
        pid=pid,
        name=head.partition("(")[2],
        state=values[_STATE],
        parent=int(values[_PPID]),
        forked=bool(int(values[_FLAGS]) & _PF_FORKNOEXEC),
        major_faults=int(values[_MAJFLT]),
        started=int(values[_STARTTIME]),
        wait_status=int(values[_EXIT_CODE]) if len(values) > _EXIT_CODE else 0,
        own_ticks=int(values[_UTIME]) + int(values[_STIME]),
        children_ticks=int(values[_CUTIME]) + int(values[_CSTIME]),
    )


def io_counters(pid: int, tid: int | None = None) -> IoCounters:
    values = fields(f"{_folder(pid, tid)}/io")
    return IoCounters(
        read_bytes=int(values.get("rchar", 0)),
        written_bytes=int(values.get("wchar", 0)),
        calls=int(values.get("syscr", 0)) + int(values.get("syscw", 0)),
        stored_bytes=int(values.get("write_bytes", 0)),
    )


def scheduler_times(pid: int, tid: int | None = None) -> SchedulerTimes:
    """Return a thread's times, or with no tid those of the main thread."""
    nanoseconds = read(f"{_folder(pid, tid)}/schedstat").split()
    if len(nanoseconds) < 2:
        return SchedulerTimes(running_s=0.0, runnable_s=0.0)
    return SchedulerTimes(running_s=int(nanoseconds[0]) / 1e9, runnable_s=int(nanoseconds[1]) / 1e9)


def descriptor_info(pid: int, fd: int) -> DescriptorInfo:
    values = fields(f"/proc/{pid}/fdinfo/{fd}")
    flags = int(values["flags"], 8) if "flags" in values else None
    return DescriptorInfo(position=int(values.get("pos", 0)), flags=flags)


def age_s(entry: Stat) -> float:
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) - entry.started / _TICKS_PER_S, 1)


def shows_system_calls() -> bool:
    """Whether this kernel shows which system call a thread sleeps in.

    gVisor's procfs has no `syscall`, `wchan` or `schedstat` (its task.go, August 2026).
    """
    return bool(read("/proc/self/syscall") or read("/proc/self/wchan"))


def all_processes() -> dict[int, Stat]:
    """Return every process that we can see, by pid."""
    processes = {}
    for pid in listing("/proc"):
        if entry := stat(pid):
            processes[pid] = entry
    return processes


def threads(pid: int) -> dict[int, Stat]:
    """Return the threads of a process, by tid."""
    found = {}
    for tid in listing(f"/proc/{pid}/task"):
        if entry := stat(pid, tid):
            found[tid] = entry
    return found


def descendants(roots: Iterable[int], table: dict[int, Stat]) -> list[Stat]:
    """Return the descendants of `roots`, parents before their children, and without the roots."""
    children: dict[int, list[Stat]] = {}
    for entry in table.values():
        children.setdefault(entry.parent, []).append(entry)
    found: list[Stat] = []
    for root in roots:
        found.extend(children.pop(root, ()))
    for entry in found:  # The list grows as it is walked.
        found.extend(children.pop(entry.pid, ()))
    return found


def command(pid: int) -> tuple[str, ...]:
    return tuple(read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0"))


def environment(pid: int) -> dict[str, str]:
    """Return the variables with which a process was started."""
    variables = {}
    for entry in read(f"/proc/{pid}/environ").split("\0"):
        name, _, value = entry.partition("=")
        if name:
            variables[name] = value
    return variables


def signals_in(pid: int, mask: str) -> tuple[int, ...]:
    """Return the signals in one of the masks of a process's status: SigCgt, ShdPnd and so on."""
    bits = int(fields(f"/proc/{pid}/status").get(mask, "0"), 16)
    return tuple(bit + 1 for bit in range(bits.bit_length()) if bits >> bit & 1)


def descriptors(pid: int) -> dict[int, str]:
    """Return what each file descriptor of a process refers to: a path, `pipe:[12]`, `socket:[34]` and so on."""
    names = {}
    for fd in listing(f"/proc/{pid}/fd"):
        if name := link(f"/proc/{pid}/fd/{fd}"):
            names[fd] = name
    return names


def memory(pid: int, address: int, size: int) -> bytes:
    """Read from the memory of a process. It takes the right to trace the process."""
    with suppressed(OSError, OverflowError, ValueError), open(f"/proc/{pid}/mem", "rb", buffering=0) as stream:
        return os.pread(stream.fileno(), size, address)
    return b""


def libraries(pid: int) -> Libraries:
    maps = read(f"/proc/{pid}/maps")
    program = link(f"/proc/{pid}/exe") or command(pid)[0]
    is_named_like_python = os.path.basename(program).startswith(("python", "pt_"))
    return Libraries(python=is_named_like_python or "/libpython" in maps, torch="/libtorch" in maps)
