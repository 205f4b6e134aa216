"""asyncio's tasks: their stacks, who owes what they await, and errors that ended them. For CPython 3.7 to 3.14.

Tasks are read during a stall and from the probe's thread, so a healthy loop pays nothing.
"""

import functools
import gc
import logging
import sys
import weakref
from types import FrameType
from typing import Any, Dict, Iterator, List, Set, Tuple

from .errors import TROUBLED_TASKS, is_users, record_errors
from .frame_locals import variables_of
from .handles import Due, due_calls
from .patching import harmless
from .state import MAX_FRAMES, Json, is_ours, place_of
from .threads import Frames, awaited_future, runners_of_futures
from .variables import is_of, iterations_in, local_of, locks_in

_MAX_TASKS = 20_000
_MAX_ALIKE = 4
_MAX_DESCRIBED = 200
_SOON_S = 30.0
"""A wait with a time-out as short as this may be a poll."""
_waits: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""A weak reference to the future that each task awaited when it was last seen."""
_reported: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Running:
    """An event loop, and the frame that it was started from. Neither is kept alive."""

    def __init__(self, loop: "weakref.ref[Any]", frame: FrameType) -> None:
        while frame.f_back is not None and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        self.loop = loop
        self._starter = id(frame), frame.f_code

    def rests(self, frames: List[FrameType]) -> bool:
        """uvloop has no frames, so at rest its thread is still in the one that started it."""
        return self._starter == (id(frames[0]), frames[0].f_code)


LOOPS: Dict[int, Running] = {}
"""The event loop that each thread ran last."""


@harmless
def _note_lost_task(record: logging.LogRecord) -> None:
    if record.exc_info and "never retrieved" in str(record.msg)[:80]:
        record_errors(record.exc_info[1], "ended_task")


def _filter(record: logging.LogRecord) -> bool:
    _note_lost_task(record)
    return True


@harmless
def watch_lost_tasks() -> None:
    """A failed task that nobody refers to is gone at once, and asyncio logs its error."""
    logging.getLogger("asyncio").addFilter(_filter)


def record_failed_tasks() -> None:
    """Asking a task for its error would mark that as read, and asyncio would no longer log it."""
    module = sys.modules.get("asyncio.tasks")
    listed = getattr(module, "_scheduled_tasks", None) or getattr(module, "_all_tasks", None) or weakref.WeakSet()
    for reference in [*listed.data.copy(), *TROUBLED_TASKS.data.copy()]:  # type: ignore[attr-defined,union-attr]
        task = reference()
        if getattr(task, "_log_traceback", False) and task not in _reported:
            _reported.add(task)
            record_errors(task._exception, "ended_task")


def describe_tasks(threads: Frames, described: List[Json]) -> List[Json]:
    """Describe the tasks of every running loop, and add to the `future_owners` of the `described` threads."""
    known = {ident: running.loop() for ident, running in list(LOOPS.items()) if ident in threads}
    loops = {ident: loop for ident, loop in known.items() if loop is not None and loop.is_running()}
    list_tasks = getattr(sys.modules.get("asyncio"), "all_tasks", lambda loop: ())
    tasks = [_Task(task, ident) for ident, loop in loops.items() for task in list(list_tasks(loop))[:_MAX_TASKS]]
    kept = _fold([task for task in tasks if task.frames])
    future_owners: Dict[int, Set[int]] = {}
    for task in tasks:
        for held in _held_by_callbacks(task.task):
            future_owners.setdefault(id(held), set()).add(task.shown_as)
    _add_pools(threads, future_owners)
    main = id(getattr(sys.modules.get("asyncio.base_events"), "_run_until_complete_cb", future_owners))
    for thread in described:
        thread["rests_in_loop"] = thread["ident"] in loops and LOOPS[thread["ident"]].rests(threads[thread["ident"]])
        future = awaited_future(threads[thread["ident"]])
        thread["future_owners"] += future_owners.get(id(future), ()) if future is not None else ()
        thread["future_owners"] += [
            t.shown_as for t in kept if t.loop == thread["ident"] and t.shown_as in future_owners.get(main, ())
        ]
    entries = _describe(kept, {id(task.task): task.shown_as for task in tasks}, future_owners)
    due = {ident: due_calls(loop) for ident, loop in loops.items()}
    _mark_deadlines(entries, {id(held) for ident in due for held in _held_by_timers(due[ident], loops[ident].time())})
    return entries + [entry for ident in due for entry in _callbacks(ident, due[ident])]


class _Task:
    def __init__(self, task: Any, loop: int) -> None:
        self.task = task
        self.loop = loop
        self.shown_as = id(task)
        self.waiter = task._fut_waiter
        self.frames = _frames_of(task._coro)
        self.stack = tuple(place_of(frame) for frame in self.frames)
        self.alike = 1
        before = _waits.get(task)
        self.woke = self.waiter is None or before is None or before() is not self.waiter
        _waits[task] = weakref.ref(task if self.waiter is None else self.waiter)


def _frames_of(awaitable: Any) -> List[FrameType]:
    """Innermost first. Empty for a task that is running, whose calls are on its thread's stack."""
    frames: List[FrameType] = []
    while awaitable is not None and len(frames) < MAX_FRAMES:
        kind = type(awaitable).__name__
        if kind in ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            awaitable = next(iter(gc.get_referents(awaitable)), None)
            continue
        prefix = {"coroutine": "cr", "generator": "gi", "async_generator": "ag"}.get(kind)
        frame = prefix and getattr(awaitable, f"{prefix}_frame")
        if not frame:
            break
        if prefix != "ag" and getattr(awaitable, f"{prefix}_running"):
            return []
        frames.insert(0, frame)
        awaitable = getattr(awaitable, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
    return frames


def _fold(tasks: List[_Task]) -> List[_Task]:
    """Thousands of rollouts wait in a few places. A few of each stand for the rest, and the rarest come first."""
    places: Dict[Any, List[_Task]] = {}
    for task in sorted(tasks, key=lambda task: id(task.task)):
        places.setdefault((task.loop, task.stack), []).append(task)
    kept = []
    for group in sorted(places.values(), key=len):
        for task in group[_MAX_ALIKE:]:
            task.shown_as = group[0].shown_as
            group[0].woke = group[0].woke or task.woke
        for task in group[:_MAX_ALIKE]:
            task.alike = len(group)
            kept.append(task)
    return kept[:_MAX_DESCRIBED]


def _held_by(callback: Any) -> Iterator[Any]:
    """`gather`, `wait`, `shield`, task groups and wrapped futures each wake their waiter from such a function."""
    yield callback
    if type(callback) is functools.partial:
        yield from (*callback.args, *callback.keywords.values())
        callback = callback.func
    owner = getattr(callback, "__self__", None)
    if is_of(owner, "asyncio.tasks", "asyncio.taskgroups", "asyncio.timeouts") and hasattr(owner, "__dict__"):
        yield from list(vars(owner).values())
    for cell in getattr(callback, "__closure__", None) or ():
        yield from gc.get_referents(cell)  # Reading an empty cell raises.


def _held_by_callbacks(future: Any) -> Iterator[Any]:
    for callback, _ in list(future._callbacks or ()):
        if type(getattr(callback, "__self__", None)) is not type(future):  # Not another task's own wake-up.
            yield from _held_by(callback)


def _held_by_timers(calls: List[Due], now: float) -> Iterator[Any]:
    for call in calls:
        if call.when is not None and call.when < now + _SOON_S:
            yield from (*_held_by(call.callback), *call.arguments)


def _add_pools(threads: Frames, future_owners: Dict[int, Set[int]]) -> None:
    """`to_thread` and `run_in_executor` chain a pool's future to the loop's."""
    for ident in runners_of_futures(threads).values():
        item = local_of(threads[ident], "futures/thread.py", "_worker", "work_item")
        for callback in list(getattr(getattr(item, "future", None), "_done_callbacks", ())):
            for held in _held_by(callback):
                future_owners.setdefault(id(held), set()).add(ident)


def _owners_of(waiter: Any, shown: Dict[int, int], future_owners: Dict[int, Set[int]]) -> Set[int]:
    if id(waiter) in shown:
        return {shown[id(waiter)]}
    found = set(future_owners.get(id(waiter), ())) if waiter is not None else set()
    for child in list(getattr(waiter, "_children", None) or ()):  # A `gather` of futures that are no tasks.
        found |= _owners_of(child, shown, future_owners)
    return found


def _describe(tasks: List[_Task], shown: Dict[int, int], future_owners: Dict[int, Set[int]]) -> List[Json]:
    entries = []
    for task in tasks:
        inner = task.frames[0]
        owner = variables_of(inner).get("self") if "/asyncio/" in inner.f_code.co_filename else None
        wanted = owner if is_of(owner, "asyncio.locks", "asyncio.queues") else task.waiter
        name = getattr(task.task, "get_name", str)()
        timeout = local_of(task.frames[:3], "asyncio/tasks.py", "wait_for _wait", "timeout")
        entry = {"ident": id(task.task), "loop": task.loop, "stack": task.stack, "alike": task.alike, "woke": task.woke}
        entry.update(
            name=task.stack[-1][2] if not name or name.startswith("Task-") else name[:100],
            wanted=id(wanted),
            future_owners=sorted(
                _owners_of(task.waiter, shown, future_owners) | _owners_of(wanted, shown, future_owners)
            ),
            locks=[locks_in(frame) if is_users(frame.f_code.co_filename) else {} for frame in task.frames],
            iterations=[iteration for frame in task.frames for iteration in iterations_in(frame)],
            has_deadline=type(timeout) in (int, float) and timeout < _SOON_S,
        )
        entries.append(entry)
    return entries


def _mark_deadlines(entries: List[Json], timed: Set[int]) -> None:
    """Mark the tasks that have a deadline. Before Python 3.12, `wait_for` runs what it bounds as a task of its own."""
    bounded = {owner for entry in entries if entry["has_deadline"] for owner in entry["future_owners"]}
    for entry in entries:
        entry["has_deadline"] = entry["has_deadline"] or entry["ident"] in timed or entry["ident"] in bounded


def _callbacks(ident: int, calls: List[Due]) -> List[Json]:
    """The job's own functions that the loop is due to call. They can work, and are no task's."""
    codes = {getattr(getattr(call.callback, "func", call.callback), "__code__", None) for call in calls[:_MAX_TASKS]}
    own: List[Tuple[str, int, str]] = [(c.co_filename, c.co_firstlineno, c.co_name) for c in codes if c is not None]
    entry = {"loop": ident, "woke": True}
    return [dict(entry, ident=abs(hash(at)), name=at[2], stack=[at]) for at in own[:_MAX_ALIKE] if is_users(at[0])]
