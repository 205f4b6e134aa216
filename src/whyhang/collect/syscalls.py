"""The system call that a thread sleeps in, and what it waits on.

The positions of the arguments are those of each call's page in section 2 of the manual.
"""

import os
import platform
import re
import signal
import struct
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from whyhang.collect import procfs
from whyhang.model import Syscall
from whyhang.model.text import as_text


class _Numbers(NamedTuple):
    """The numbers of some system calls on each architecture."""

    x86_64: tuple[int, ...]
    aarch64: tuple[int, ...]


# Calls that wait alike, and take the arguments that we read in the same positions, share a row.
_CALLS = {
    "read": _Numbers(x86_64=(0, 17, 19, 45, 47), aarch64=(63, 67, 65, 207, 212)),
    "write": _Numbers(x86_64=(1, 18, 20, 40, 44, 46), aarch64=(64, 68, 66, 71, 206, 211)),
    "poll": _Numbers(x86_64=(7,), aarch64=()),
    "ppoll": _Numbers(x86_64=(271,), aarch64=(73,)),
    "select": _Numbers(x86_64=(23, 270), aarch64=(72,)),
    "epoll": _Numbers(x86_64=(232, 281), aarch64=(22,)),
    "futex": _Numbers(x86_64=(202,), aarch64=(98,)),
    "sleep": _Numbers(x86_64=(34, 35, 128, 230), aarch64=(101, 115, 137)),
    "sigsuspend": _Numbers(x86_64=(130,), aarch64=(133,)),
    "wait4": _Numbers(x86_64=(61,), aarch64=(260,)),
    "waitid": _Numbers(x86_64=(247,), aarch64=(95,)),
    "flock": _Numbers(x86_64=(72, 73), aarch64=(25, 32)),
    "open": _Numbers(x86_64=(2,), aarch64=()),
    "openat": _Numbers(x86_64=(257,), aarch64=(56,)),
    "accept": _Numbers(x86_64=(43, 288), aarch64=(202, 242)),
    "connect": _Numbers(x86_64=(42,), aarch64=(203,)),
    "sync": _Numbers(x86_64=(74, 75), aarch64=(82, 83)),
    "restart_syscall": _Numbers(x86_64=(219,), aarch64=(128,)),
}
_KINDS_BY_WCHAN: dict[str, Literal["futex", "sleep", "child", "read", "write", "poll", "file_lock"]] = {
    "futex": "futex",
    "nanosleep": "sleep",
    "do_wait": "child",
    "pipe_read": "read",
    "pipe_write": "write",
    "poll": "poll",
    "select": "poll",
    "lock_inode": "file_lock",
}
"""The kind of wait, by a part of the name of the kernel function in which a thread sleeps. The first match counts."""

_ARGUMENTS = 6
_INT_MASK = 0xFFFFFFFF
"""An `int` argument fills only the lower half of its register."""
_FUTEX_PRIVATE_FLAG = 128
_FD_SETSIZE = 1024
_POLLFD = struct.Struct("i4x")
"""A `struct pollfd`, of which only the descriptor is read."""
_MAX_WATCHED = 64
"""Bounds the descriptors that are listed for one `poll` or `epoll_wait`."""
_MAX_PATH_BYTES = 256


class _RawCall(NamedTuple):
    name: str
    """The key of its row in `_CALLS`, or "other"."""
    args: list[int]


class _Poll(NamedTuple):
    descriptors: list[int]
    timed: bool


def _names_by_number() -> dict[int, str]:
    """Return the calls of this machine. On an architecture that is not in the table, there are none."""
    machine = platform.machine()
    names = {}
    if machine in _Numbers._fields:
        for name, numbers in _CALLS.items():
            for number in getattr(numbers, machine):
                names[number] = name
    return names


_NAMES = _names_by_number()


def read_syscall(pid: int, tid: int, *, state: str, files: Mapping[int, str]) -> Syscall | None:
    """Return the call in which a thread sleeps, or None if it runs. `state` is the letter in its `stat`."""
    if state not in "SD":
        return None
    words = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if words == ["running"]:
        return None
    call = _parse(words)
    if call is None:
        return _from_wchan(pid, tid, state)
    if call.name == "restart_syscall":  # A timed wait goes on in this after a tracer has paused it.
        return _from_wchan(pid, tid, state) or Syscall("other", timed=True)
    return _describe(pid, call, state=state, files=files)


def sleeps_in(pid: int) -> str | None:
    """Return the kind of call in which a main thread sleeps, at the cost of one read: futex, io, child or sleep.

    The answer is empty if the thread runs, and None if the kernel does not show it.
    """
    words = procfs.read(f"/proc/{pid}/syscall").split()
    if not words:
        return None
    call = _parse(words)
    if call is None or call.name in ("other", "restart_syscall"):
        return ""
    if call.name in ("select", "poll", "ppoll"):
        descriptor_count = call.args[0] if call.name == "select" else call.args[1]
        if not descriptor_count:
            return "sleep"  # As `time.sleep` does before Python 3.11.
    if call.name in ("wait4", "waitid"):
        return "child"
    if call.name in ("futex", "sleep"):
        return call.name
    return "io"


def _parse(words: Sequence[str]) -> _RawCall | None:
    """Parse a `syscall` file, which has the call's number and then its arguments in hexadecimal."""
    if len(words) <= _ARGUMENTS or not words[0].isdigit():
        return None
    args = [int(word, 16) for word in words[1 : 1 + _ARGUMENTS]]
    return _RawCall(_NAMES.get(int(words[0]), "other"), args)


def _describe(pid: int, call: _RawCall, *, state: str, files: Mapping[int, str]) -> Syscall:
    name = call.name
    file = files.get(call.args[0] & _INT_MASK)
    its_file = (file,) if file else ()  # For the calls that take a descriptor first.
    if name in ("open", "openat"):
        return _open_call(pid, call)
    if state == "D" or name == "sync":
        return Syscall("disk", files=its_file if name in ("read", "write", "sync") else ())
    if name in ("read", "write", "accept", "connect"):
        return Syscall(name, timed=_has_alarm(pid), files=its_file)  # type: ignore[arg-type]
    if name == "futex":
        operation = call.args[1]
        timeout = call.args[3]
        return Syscall("futex", timed=timeout != 0 or _has_alarm(pid), private=bool(operation & _FUTEX_PRIVATE_FLAG))
    if name in ("wait4", "waitid"):
        return Syscall("child", pid=_awaited_child(call))
    if name == "flock":
        return Syscall("file_lock", timed=_has_alarm(pid), files=its_file, pid=_lock_holder(pid))
    if name in ("poll", "ppoll", "select", "epoll"):
        return _poll_call(pid, call, files)
    if name == "sigsuspend" and signal.SIGCHLD in procfs.signals_in(pid, "SigCgt") and not _has_alarm(pid):
        return Syscall("child")  # The `wait` of dash 0.5.
    if name in ("sleep", "sigsuspend"):
        return Syscall("sleep", timed=True)
    return Syscall("other", timed=True)


def _from_wchan(pid: int, tid: int, state: str) -> Syscall | None:
    """Tell the call from the thread's `wchan`, which is all that is left without tracing rights."""
    if state == "D":
        return Syscall("disk", timed=True, private=True)
    wchan = procfs.read(f"/proc/{pid}/task/{tid}/wchan")
    for part, kind in _KINDS_BY_WCHAN.items():
        if part in wchan:
            return Syscall(kind, timed=True, private=True)
    return None


def _as_int(register: int) -> int:
    """Return the value of an `int` argument, with its sign."""
    return int(struct.unpack("i", struct.pack("I", register & _INT_MASK))[0])


def _has_alarm(pid: int) -> bool:
    """Whether a process handles SIGALRM, which is a time-out on every wait."""
    return signal.SIGALRM in procfs.signals_in(pid, "SigCgt")


def _open_call(pid: int, call: _RawCall) -> Syscall:
    address = call.args[1] if call.name == "openat" else call.args[0]
    path = as_text(procfs.memory(pid, address, _MAX_PATH_BYTES).partition(b"\0")[0])
    return Syscall("open", files=(path,) if path else ())


def _awaited_child(call: _RawCall) -> int | None:
    """Return the pid of the child, or None for a wait for any of several."""
    if call.name == "wait4":
        child = _as_int(call.args[0])
    elif call.args[0] == os.P_PID:
        child = call.args[1]
    else:
        return None
    return child if child > 0 else None


def _poll_call(pid: int, call: _RawCall, files: Mapping[int, str]) -> Syscall:
    if call.name == "epoll":
        poll = _read_epoll(pid, call)
    elif call.name == "select":
        poll = _read_select(pid, call)
    else:
        poll = _read_poll(pid, call)
    names = tuple(dict.fromkeys(files[fd] for fd in poll.descriptors if fd in files))
    if names or call.name == "epoll":
        return Syscall("poll", timed=poll.timed, files=names)
    return Syscall("sleep", timed=poll.timed)


def _read_epoll(pid: int, call: _RawCall) -> _Poll:
    epoll_fd = call.args[0]
    timeout_ms = _as_int(call.args[3])
    targets = re.findall(r"^tfd:\s+(\d+)", procfs.read(f"/proc/{pid}/fdinfo/{epoll_fd}"), re.M)
    return _Poll([int(fd) for fd in targets[:_MAX_WATCHED]], timed=timeout_ms >= 0)


def _read_select(pid: int, call: _RawCall) -> _Poll:
    nfds, readfds, writefds, _, timeout, _ = call.args
    count = min(nfds & _INT_MASK, _FD_SETSIZE)
    mask = 0
    for address in (readfds, writefds):
        if address:
            mask |= int.from_bytes(procfs.memory(pid, address, (count + 7) // 8), "little")
    return _Poll([fd for fd in range(count) if mask >> fd & 1], timed=timeout != 0)


def _read_poll(pid: int, call: _RawCall) -> _Poll:
    address, count, timeout = call.args[:3]
    data = procfs.memory(pid, address, _POLLFD.size * min(count, _MAX_WATCHED))
    whole_entries = data[: len(data) - len(data) % _POLLFD.size]
    descriptors = [fd for (fd,) in _POLLFD.iter_unpack(whole_entries)]
    if call.name == "ppoll":  # Its time-out is a pointer, where that of `poll` is a number.
        return _Poll(descriptors, timed=timeout != 0)
    return _Poll(descriptors, timed=_as_int(timeout) >= 0)


def _lock_holder(waiter: int) -> int | None:
    """Return the pid that holds the file lock for which `waiter` waits.

    /proc/locks lists each waiter, marked with an arrow, under the lock that it wants:

        1: FLOCK  ADVISORY  WRITE 100 08:01:7 0 EOF
        1: -> FLOCK  ADVISORY  WRITE 200 08:01:7 0 EOF
    """
    holder = None
    for line in procfs.read("/proc/locks").splitlines():
        words = line.split()
        if len(words) <= 5:
            continue
        if words[1] != "->":
            holder = int(words[4]) if words[4].isdigit() else None
        elif words[5] == str(waiter):
            return holder
    return None
