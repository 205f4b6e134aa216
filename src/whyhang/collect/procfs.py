"""Reading /proc. A process may end, or refuse us, at any moment: every function then returns nothing."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from whyhang.model.text import as_text

_FORKED_WITHOUT_EXEC = 0x40


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    forked: bool
    major_faults: int
    started: int
    """In clock ticks since boot. With the pid, it names a process for good."""
    wait_status: int
    own_ticks: int
    children_ticks: int

    @property
    def ended(self) -> bool:
        return self.state in "ZX"


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as stream:
            return as_text(stream.read())
    except OSError:
        return ""


def listing(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(path) if name.isdigit()]
    except OSError:
        return []


def stat(pid: int, tid: int | None = None) -> Stat | None:
    text = read(f"/proc/{pid}/task/{tid}/stat" if tid else f"/proc/{pid}/stat")
    head, _, tail = text.rpartition(")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    forked, status = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC), int(fields[49]) if len(fields) > 49 else 0
    own, children = (int(fields[at]) + int(fields[at + 1]) for at in (11, 13))
    name, parent, faults, started = head.partition("(")[2], int(fields[1]), int(fields[9]), int(fields[19])
    return Stat(pid, name, fields[0], parent, forked, faults, started, status, own, children)


def age_s(entry: Stat) -> float:
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) - entry.started / os.sysconf("SC_CLK_TCK"), 1)


def shows_system_calls() -> bool:
    """gVisor's procfs has no `syscall`, `wchan` or `schedstat` (its task.go, August 2026)."""
    return bool(read("/proc/self/syscall") or read("/proc/self/wchan"))


def all_processes() -> dict[int, Stat]:
    return {pid: found for pid in listing("/proc") if (found := stat(pid))}


def descendants(roots: Iterable[int], table: dict[int, Stat]) -> list[Stat]:
    """Parents before their children, and without the roots."""
    children: dict[int, list[Stat]] = {}
    for entry in table.values():
        children.setdefault(entry.parent, []).append(entry)
    found = [child for root in roots for child in children.pop(root, ())]
    for entry in found:
        found.extend(children.pop(entry.pid, ()))
    return found


def command(pid: int) -> tuple[str, ...]:
    return tuple(read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0"))


def environment(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs if name}


def fields(path: str) -> dict[str, str]:
    """A file of `name: value` lines."""
    return {name: value.strip() for name, _, value in (line.partition(":") for line in read(path).splitlines())}


def signals_in(pid: int, mask: str) -> tuple[int, ...]:
    """One of the sets in a process's status: SigCgt, ShdPnd and so on."""
    bits = int(fields(f"/proc/{pid}/status").get(mask, "0"), 16)
    return tuple(place + 1 for place in range(bits.bit_length()) if bits >> place & 1)


def link(path: str) -> str:
    try:
        return as_text(os.fsencode(os.readlink(path)))
    except OSError:
        return ""


def descriptors(pid: int) -> dict[int, str]:
    return {fd: name for fd in listing(f"/proc/{pid}/fd") if (name := link(f"/proc/{pid}/fd/{fd}"))}


def memory(pid: int, address: int, size: int) -> bytes:
    with contextlib.suppress(OSError, OverflowError, ValueError), open(f"/proc/{pid}/mem", "rb", buffering=0) as stream:
        return os.pread(stream.fileno(), size, address)
    return b""


class Libraries(NamedTuple):
    python: bool
    torch: bool


def libraries(pid: int) -> Libraries:
    maps = read(f"/proc/{pid}/maps")
    program = link(f"/proc/{pid}/exe") or command(pid)[0]
    python = program.rpartition("/")[2].startswith(("python", "pt_")) or "/libpython" in maps
    return Libraries(python, "/libtorch" in maps)
