"""asyncio's tasks as the probe saw them, with when each last woke and who else knows what it awaits."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from whyhang.collect.locks import with_locks
from whyhang.collect.probe_files import SeenLock, SeenTask, Snapshot
from whyhang.collect.source import Sources
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Activity, Lock, Stack, Thread

_MAX_STACKS = 4096
"""After this many different stacks in one process, a new one no longer counts as movement."""

_ObjectNames = dict[int, str]
"""The names that the code of one thread or task has for locks, queues, events and futures, by `SeenLock.id`."""


class TaskMeter:
    """Measures the activity of one process's tasks through one stall.

    Tasks come and go, so they are told apart by their stacks.
    """

    def __init__(self) -> None:
        self._first_sampled_at = 0.0
        self._sampled_at: float | None = None
        self._stacks: set[Stack] = set()
        self._moved_at: dict[Stack, float] = {}
        self._woke_at: dict[Stack, float] = {}

    def read(self, now: float, snapshot: Snapshot, sources: Sources) -> tuple[Thread, ...]:
        """Return the tasks of a snapshot, each with its activity since the last call."""
        if self._sampled_at is None:
            window_s = 0.0
            self._first_sampled_at = now
            self._stacks.update(task.stack for task in snapshot.tasks)
        else:
            window_s = now - self._sampled_at
            self._note_changes(now, snapshot.tasks)
        self._sampled_at = now

        names = {thread.ident: _object_names(thread.locks or ()) for thread in snapshot.threads}
        names |= {task.ident: _object_names(task.locks) for task in snapshot.tasks}
        return tuple(
            _as_thread(task, activity=self._activity(task, now, window_s), names=names, sources=sources)
            for task in snapshot.tasks
        )

    def _note_changes(self, now: float, tasks: Iterable[SeenTask]) -> None:
        for task in tasks:
            if task.stack not in self._stacks and len(self._stacks) < _MAX_STACKS:
                self._moved_at[task.stack] = now
            self._stacks.add(task.stack)
            if task.woke:
                self._woke_at[task.stack] = now

    def _activity(self, task: SeenTask, now: float, window_s: float) -> Activity:
        moved_at = self._moved_at.get(task.stack)
        woke_at = self._woke_at.get(task.stack)
        return Activity(
            window_s=window_s,
            still_for_s=now - (moved_at or self._first_sampled_at),
            advanced_ago_s=None if woke_at is None else now - woke_at,
            has_moved=moved_at is not None,
        )


def _object_names(frames: Iterable[Mapping[str, SeenLock]]) -> _ObjectNames:
    names = {}
    for objects in frames:
        for name, seen in objects.items():
            names[seen.id] = name
    return names


def _as_thread(task: SeenTask, *, activity: Activity, names: Mapping[int, _ObjectNames], sources: Sources) -> Thread:
    """Return the record of a task. `names` is by the `ident` of each thread and task of the process."""
    sharers = tuple(ident for ident, objects in names.items() if task.wanted in objects and ident != task.ident)
    thread = Thread(
        stack=task.stack,
        name=task.name,
        ident=task.ident,
        activity=activity,
        has_deadline=task.has_deadline,
        iterations=task.iterations,
        future_owners=task.future_owners,
        loop=task.loop,
        alike=task.alike,
        sharers=sharers,
    )
    wants = None
    frame = own_frame(task.stack)
    if frame and task.wanted:
        name = names[task.ident].get(task.wanted, "")
        wants = Lock(key=str(task.wanted), name=name, frame=frame, exact=True, reentrant=False)
    return replace(with_locks(thread, sources, task.locks), wants=wants)
