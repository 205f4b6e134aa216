"""Which locks a thread holds and wants: the source gives their names, and the probe the objects behind them."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from whyhang.collect.probe_files import SeenLock
from whyhang.collect.source import Sources, read_locks
from whyhang.knowledge.libraries import NOTEBOOK_PACKAGES
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import own_stack
from whyhang.model import Frame, Lock, Thread

_Objects = Mapping[str, SeenLock]
"""The locks that the probe found in one frame, by their names in the source."""


def with_locks(thread: Thread, sources: Sources, seen: Sequence[_Objects] | None) -> Thread:
    """Return the thread with its locks. `seen` has the probe's findings for each frame, if it made any."""
    sleeps_on_no_lock = thread.syscall is not None and thread.syscall.kind != "futex"
    if sleeps_on_no_lock and seen is None:
        return thread
    holds = []
    wants = None
    for depth, frame in enumerate(own_stack(thread.stack)):
        if _is_skipped(frame, depth):
            continue
        path = sources.path(frame)
        if not path:
            continue
        names = read_locks(path, frame.line)
        objects = seen[depth] if seen and depth < len(seen) else None
        for name, line in names.held:
            if lock := _find_lock(name, Frame(frame.file, line, frame.function), objects):
                holds.append(lock)
        if depth > 0:
            continue
        wanted = []
        for name in names.wanted:
            if lock := _find_lock(name, frame, objects):
                wanted.append(lock)
        if len(wanted) > 1:  # In `with a, b:` there is no telling which of them it has reached.
            wanted = [replace(lock, exact=False) for lock in wanted]
        if wanted:
            wants = wanted[-1]
            holds += wanted[:-1]
    return replace(thread, wants=wants, holds=tuple(holds))


def _is_skipped(frame: Frame, depth: int) -> bool:
    """Whether the frame is one of a library whose own locks are not followed. The innermost frame has depth 0."""
    package = package_of(frame.file)
    if package in ("torch", *NOTEBOOK_PACKAGES) or frame.file.endswith("/threading.py"):
        return True
    return package == "stdlib" and depth > 0 and "logging" not in frame.file


def _find_lock(name: str, frame: Frame, objects: _Objects | None) -> Lock | None:
    """Return the lock of this name, or None if the probe saw that it is no lock."""
    is_a_subscript = "[" in name
    if objects is None or (name not in objects and is_a_subscript):
        return Lock(key=name.rpartition(".")[2], name=name, frame=frame)
    seen = objects.get(name)
    if seen is None:
        return None
    return Lock(key=str(seen.id), name=name, frame=frame, exact=True, reentrant=seen.reentrant, owner=seen.owner)
