"""asyncio's tasks as the probe saw them, with when each last woke and who else knows what it awaits."""

from collections.abc import Hashable, Iterable, Mapping

from msgspec.structs import replace

from whyhang.collect.locks import with_locks
from whyhang.collect.probe_files import SeenLock, SeenTask, Snapshot
from whyhang.collect.source import Sources
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Activity, Lock, Stack, Thread

_MAX_PLACES = 4096


class TaskMeter:
    """Follows the tasks of one process through one stall. They come and go, so it goes by where they wait."""

    def __init__(self) -> None:
        self._time: float | None = None
        self._began = 0.0
        self._places: set[Hashable] = set()
        self._moved_at: dict[Stack, float] = {}
        self._woke_at: dict[Stack, float] = {}

    def read(self, now: float, snapshot: Snapshot, sources: Sources) -> tuple[Thread, ...]:
        window = None if self._time is None else now - self._time
        self._time, self._began = now, now if window is None else self._began
        for task in snapshot.tasks:
            is_new = task.stack not in self._places and len(self._places) < _MAX_PLACES
            self._places.add(task.stack)
            if window is not None and is_new:
                self._moved_at[task.stack] = now
            if window is not None and task.woke:
                self._woke_at[task.stack] = now
        named = {one.ident: _objects(one.locks or ()) for one in snapshot.threads}
        named |= {task.ident: _objects(task.locks) for task in snapshot.tasks}
        return tuple(_task(task, self._activity(task, now, window), named, sources) for task in snapshot.tasks)

    def _activity(self, task: SeenTask, now: float, window: float | None) -> Activity:
        moved_at, woke_at = self._moved_at.get(task.stack), self._woke_at.get(task.stack)
        still_for, woke_ago = now - (moved_at or self._began), None if woke_at is None else now - woke_at
        return Activity(window or 0.0, still_for_s=still_for, advanced_ago_s=woke_ago, has_moved=moved_at is not None)


def _objects(frames: Iterable[Mapping[str, SeenLock]]) -> dict[int, str]:
    return {seen.id: name for frame in frames for name, seen in frame.items()}


def _task(task: SeenTask, activity: Activity, named: Mapping[int, Mapping[int, str]], sources: Sources) -> Thread:
    sharers = tuple(ident for ident, objects in named.items() if task.wanted in objects and ident != task.ident)
    thread = Thread(task.stack, task.name, ident=task.ident, activity=activity, has_deadline=task.has_deadline)
    thread = replace(
        thread,
        iterations=task.iterations,
        future_owners=task.future_owners,
        loop=task.loop,
        alike=task.alike,
        sharers=sharers,
    )
    frame, name = own_frame(task.stack), named[task.ident].get(task.wanted or 0, "")
    wants = Lock(str(task.wanted), name, frame, True, False) if frame and task.wanted else None
    return replace(with_locks(thread, sources, task.locks), wants=wants)
