"""Which queues, events and futures the code that an error ended had any way to reach.

Each of those waits on a `threading.Condition`. A thread that could reach none that is awaited was a bystander.
The search runs none of the job's code, and keeps only ids.
"""

import collections
import gc
import queue
import sys
import threading
import weakref
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Deque, Dict, Iterator, List, Optional, Set

from .errors import OFTEN, is_users
from .frame_locals import variables_of
from .patching import harmless
from .state import STATE, Json, has_a_gil

_MAX_OBJECTS = 5000
"""A search of this many objects takes a few milliseconds. One that does not end by then tells nothing."""
_MAX_CONDITIONS = 64
_MAX_WATCHED = 4096
_watched: "Deque[weakref.ref[Any]]" = collections.deque(maxlen=_MAX_WATCHED)


@harmless
def note_reach(entry: Optional[Json], error: BaseException) -> None:
    """Add to an error's record the conditions that its frames can reach, if all of them are found."""
    if entry is None:
        return
    earlier = entry.pop("reach", None)
    if entry["count"] > OFTEN:  # Too dear to repeat for ever.
        return
    if (earlier or entry["count"] == 1) and has_a_gil() and error.__traceback__ is not None:
        entry["reach"] = _search(error, earlier or {"conditions": [], "has_a_queue": False})
        STATE.save()


def _search(error: BaseException, earlier: Json) -> Optional[Json]:
    """Return what the error's frames can reach, together with what those of its `earlier` occurrences could."""
    waiting: List[Any] = []
    entry = error.__traceback__
    while entry is not None:
        waiting.extend(_held_by_frame(entry.tb_frame))
        entry = entry.tb_next

    seen: Dict[int, Any] = {}
    conditions = earlier["conditions"]
    has_a_queue = earlier["has_a_queue"]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        has_a_queue = has_a_queue or issubclass(kind, queue.Queue) or kind.__name__ in ("SimpleQueue", "deque")
        if issubclass(kind, threading.Condition):
            _list_while_alive(value, conditions)
        elif kind in (list, tuple, set, dict) and len(value) > _MAX_OBJECTS:
            return None  # It may be a whole data set, which is not to be copied.
        else:
            waiting.extend(_held_by(value))
        if len(seen) + len(waiting) > _MAX_OBJECTS or len(conditions) > _MAX_CONDITIONS:
            return None
    return {"conditions": conditions, "has_a_queue": has_a_queue}


def _list_while_alive(condition: Any, ids: List[int]) -> None:
    """Add a condition's id to a list until it is freed. A dead thread's own are, and their ids are soon used again."""
    number = id(condition)
    if number not in ids:
        ids.append(number)
        _watched.append(weakref.ref(condition, lambda _: ids.remove(number)))


def _held_by_frame(frame: FrameType) -> List[Any]:
    return [*variables_of(frame).values(), *_globals_named(frame.f_code, frame.f_globals)]


def _held_by(value: Any) -> List[Any]:
    """Return what an object refers to. Globals and classes are followed only in the user's code."""
    kind = type(value)
    if kind is FunctionType:
        named = _globals_named(value.__code__, value.__globals__)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    if issubclass(kind, type):
        is_the_users = _is_users_module(sys.modules.get(vars(value).get("__module__", "")))
        return [*vars(value).values(), *value.__bases__] if is_the_users else []
    if kind is BuiltinFunctionType:
        return [value.__self__]
    if issubclass(kind, (ModuleType, FrameType, BaseException)):
        return []
    return [kind, *gc.get_referents(value)]


def _globals_named(code: CodeType, namespace: Dict[str, Any]) -> Iterator[Any]:
    """Yield the globals that the user's code names, and what it may name in the user's other modules."""
    if not is_users(code.co_filename):
        return
    names = _names_in(code)
    namespaces = [namespace]
    for current in namespaces:
        for name in names:
            value = current.get(name)
            yield value
            if _is_users_module(value) and all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))


def _names_in(code: CodeType) -> Set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _is_users_module(value: Any) -> bool:
    if type(value) is not ModuleType:
        return False
    file = vars(value).get("__file__")
    return is_users(file) if file else vars(value).get("__name__") == "__main__"
