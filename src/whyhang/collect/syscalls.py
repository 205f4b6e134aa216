"""The system call that a thread sleeps in, and what it waits on."""

import os
import platform
import re
import signal
import struct
from collections.abc import Mapping

from whyhang.collect import procfs
from whyhang.model import Syscall
from whyhang.model.text import as_text

# Each call's kind, and its numbers on x86-64 and on Arm.
_CALLS = {
    "read": ((0, 17, 19, 45, 47), (63, 67, 65, 207, 212)),
    "write": ((1, 18, 20, 40, 44, 46), (64, 68, 66, 71, 206, 211)),
    "poll": ((7,), ()),
    "ppoll": ((271,), (73,)),
    "select": ((23, 270), (72,)),
    "epoll": ((232, 281), (22,)),
    "futex": ((202,), (98,)),
    "sleep": ((34, 35, 128, 230), (101, 115, 137)),
    "sigsuspend": ((130,), (133,)),
    "wait4": ((61,), (260,)),
    "waitid": ((247,), (95,)),
    "flock": ((72, 73), (25, 32)),
    "open": ((2,), ()),
    "openat": ((257,), (56,)),
    "accept": ((43, 288), (202, 242)),
    "connect": ((42,), (203,)),
    "sync": ((74, 75), (82, 83)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_NAMES = {} if _COLUMN is None else {number: name for name, row in _CALLS.items() for number in row[_COLUMN]}
_RESTARTED = None if _COLUMN is None else (219, 128)[_COLUMN]
_FUTEX_PRIVATE = 128
_MAX_WATCHED = 64
_WCHANS = (("futex", "futex"), ("nanosleep", "sleep"), ("do_wait", "child"), ("pipe_read", "read"),
           ("pipe_write", "write"), ("poll", "poll"), ("select", "poll"), ("lock_inode", "file_lock"))  # fmt: skip


def read_syscall(pid: int, tid: int, state: str, files: Mapping[int, str]) -> Syscall | None:
    if state not in "SD":
        return None
    words = procfs.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if len(words) < 7 or not words[0].isdigit():
        return _from_wchan(pid, tid, state) if words != ["running"] else None
    if int(words[0]) == _RESTARTED:  # As a timed wait is after a tracer has paused it.
        return _from_wchan(pid, tid, state) or Syscall("other", True)
    name, args = _NAMES.get(int(words[0]), "other"), [int(word, 16) for word in words[1:7]]
    on_fd = tuple(filter(None, [files.get(args[0] & 0xFFFFFFFF)]))
    if name in ("open", "openat"):
        path = as_text(procfs.memory(pid, args[name == "openat"], 256).partition(b"\0")[0])
        return Syscall("open", files=(path,) if path else ())
    if state == "D" or name == "sync":
        return Syscall("disk", files=on_fd if name in ("read", "write", "sync") else ())
    if name in ("read", "write", "accept", "connect"):
        return Syscall(name, _has_alarm(pid), files=on_fd)  # type: ignore[arg-type]
    if name == "futex":
        return Syscall("futex", args[3] != 0 or _has_alarm(pid), private=bool(args[1] & _FUTEX_PRIVATE))
    if name in ("wait4", "waitid"):
        child = _signed(args[0]) if name == "wait4" else args[1] * (args[0] == os.P_PID)
        return Syscall("child", pid=child if child > 0 else None)
    if name == "flock":
        return Syscall("file_lock", _has_alarm(pid), files=on_fd, pid=_lock_holder(pid))
    if name in ("poll", "ppoll", "select", "epoll"):
        watched, timed = _polled(pid, name, args)
        names = tuple(dict.fromkeys(files[fd] for fd in watched if fd in files))
        return Syscall("poll" if names or name == "epoll" else "sleep", timed, files=names)
    if name == "sigsuspend" and signal.SIGCHLD in procfs.signals_in(pid, "SigCgt") and not _has_alarm(pid):
        return Syscall("child")  # The `wait` of dash 0.5.
    return Syscall("sleep", True) if name in ("sleep", "sigsuspend") else Syscall("other", True)


def sleeps_in(pid: int) -> str | None:
    """For a main thread, at the cost of one read: futex, io, child or sleep. Empty if it runs, None if not shown."""
    words = procfs.read(f"/proc/{pid}/syscall").split()
    if len(words) < 7 or not words[0].isdigit():
        return "" if words else None
    name = _NAMES.get(int(words[0]), "other")
    if name in ("select", "poll", "ppoll") and not int(words[1 if name == "select" else 2], 16):
        return "sleep"  # As `time.sleep` does before Python 3.11.
    return {"wait4": "child", "waitid": "child", "futex": name, "sleep": name, "other": ""}.get(name, "io")


def _from_wchan(pid: int, tid: int, state: str) -> Syscall | None:
    """All that is left without tracing rights."""
    wchan = procfs.read(f"/proc/{pid}/task/{tid}/wchan")
    kind = "disk" if state == "D" else next((kind for mark, kind in _WCHANS if mark in wchan), None)
    return Syscall(kind, True, private=True) if kind else None  # type: ignore[arg-type]


def _signed(value: int) -> int:
    return int(struct.unpack("i", struct.pack("I", value & 0xFFFFFFFF))[0])


def _has_alarm(pid: int) -> bool:
    """A handler for SIGALRM is a time-out on every wait."""
    return signal.SIGALRM in procfs.signals_in(pid, "SigCgt")


def _polled(pid: int, name: str, args: list[int]) -> tuple[list[int], bool]:
    if name == "epoll":
        targets = re.findall(r"^tfd:\s+(\d+)", procfs.read(f"/proc/{pid}/fdinfo/{args[0]}"), re.M)
        return [int(fd) for fd in targets[:_MAX_WATCHED]], _signed(args[3]) >= 0
    if name == "select":
        count = min(args[0] & 0xFFFFFFFF, 1024)
        sets = (procfs.memory(pid, address, (count + 7) // 8) for address in args[1:3] if address)
        masks = [int.from_bytes(bits, "little") for bits in sets]
        return [fd for fd in range(count) if any(mask >> fd & 1 for mask in masks)], args[4] != 0
    data = procfs.memory(pid, args[0], 8 * min(args[1], _MAX_WATCHED))
    watched = [fd for fd, _ in struct.iter_unpack("ii", data[: len(data) // 8 * 8])]
    return watched, args[2] != 0 if name == "ppoll" else _signed(args[2]) >= 0


def _lock_holder(waiter: int) -> int | None:
    """/proc/locks lists each waiter, marked with an arrow, under the lock that it wants."""
    holder = None
    for words in map(str.split, procfs.read("/proc/locks").splitlines()):
        if len(words) > 5 and words[1] != "->":
            holder = int(words[4]) if words[4].isdigit() else None
        elif len(words) > 5 and words[5] == str(waiter):
            return holder
    return None
