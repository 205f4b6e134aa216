"""Which locks a thread holds and wants: the source gives their names, and the probe the objects behind them."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from whyhang.collect.probe_files import SeenLock
from whyhang.collect.source import Locks, Sources, read_locks
from whyhang.knowledge.packages import OF_NOTEBOOKS, package_of
from whyhang.knowledge.stacks import own_stack
from whyhang.model import Frame, Lock, Thread


def with_locks(thread: Thread, sources: Sources, seen: Sequence[Mapping[str, SeenLock]] | None) -> Thread:
    """`seen` has the probe's findings for each frame, if it made any."""
    if thread.syscall is not None and thread.syscall.kind != "futex" and seen is None:
        return thread
    holds: list[Lock] = []
    wants = None
    for depth, frame in enumerate(own_stack(thread.stack)):
        if (
            package_of(frame.file) in ("torch", *OF_NOTEBOOKS)
            or frame.file.endswith("/threading.py")
            or (package_of(frame.file) == "stdlib" and depth > 0 and "logging" not in frame.file)
        ):
            continue
        objects = seen[depth] if seen and depth < len(seen) else None
        names = read_locks(path, frame.line) if (path := sources.path(frame)) else Locks()
        for name, line in names.held:
            holds += _lock(name, Frame(frame.file, line, frame.function), objects)
        if depth == 0:
            wanted = [lock for name in names.wanted for lock in _lock(name, frame, objects)]
            # In `with a, b:` there is no telling which of them it has reached.
            wants = wanted[0] if len(wanted) == 1 else wanted and replace(wanted[-1], exact=False)
            holds += [replace(lock, exact=False) for lock in wanted[:-1]]
    return replace(thread, wants=wants or None, holds=tuple(holds))


def _lock(name: str, frame: Frame, objects: Mapping[str, SeenLock] | None) -> list[Lock]:
    if objects is None or (name not in objects and "[" in name):
        return [Lock(name.rpartition(".")[2], name, frame)]
    found = objects.get(name)
    return [Lock(str(found.id), name, frame, True, found.reentrant, owner=found.owner)] if found else []
