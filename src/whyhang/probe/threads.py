"""Each thread's stack, which objects the locks in its source are, and how far its loops have counted."""

import dis
import functools
import gc
import inspect
import re
import sys
import threading
import types
from typing import Any, Callable, Dict, List, Optional, Tuple

from .errors import is_users
from .handling import note_handling
from .state import Json, frames_from, place_of

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
_MAX_DEPTH, _MAX_VISITS = 3, 400
_last_seen: Dict[int, Any] = {}


def describe_threads() -> List[Json]:
    known = {thread.ident: thread for thread in threading.enumerate()}
    described, seen = [], {}
    handled = _of_each_thread(getattr(sys, "_current_exceptions", dict))  # From Python 3.10.
    for ident, top in _of_each_thread(sys._current_frames).items():
        frames = frames_from(top)
        if ident == threading.get_ident() or not frames:
            continue
        thread = known.get(ident)
        seen[ident] = (id(top), top.f_lasti)
        entry: Json = {
            "ident": ident,
            "tid": getattr(thread, "native_id", None),
            "name": getattr(thread, "name", None),
            "daemon": getattr(thread, "daemon", True),
            "main": thread is threading.main_thread(),
            "stack": [place_of(frame) for frame in frames],
        }
        # Locals are read only from a thread that stands still and is not being traced.
        if _last_seen.get(ident) == seen[ident] and not any(frame.f_trace for frame in frames):
            entry["locks"] = [_locks_in(frame) for frame in frames]
            entry["joins"] = _joined(frames)
            entry["has_deadline"] = _has_deadline(frames)
            entry["turns"] = [turn for frame in frames for turn in _turns_in(frame)]
            if ident in handled:
                error = handled[ident]
                note_handling(error[1] if isinstance(error, tuple) else error, "waiting", ident, 0)
        described.append(entry)
    _last_seen.clear()
    _last_seen.update(seen)
    return described


def _of_each_thread(read: Callable[[], Dict[int, Any]]) -> Dict[int, Any]:
    """On Python 3.11, a garbage collection inside such a call can deadlock the interpreter."""
    must_pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        return read()
    finally:
        if must_pause:
            gc.enable()


def _variables(frame: types.FrameType) -> Dict[str, Any]:
    code = frame.f_code
    if {"locals", "vars", "exec", "eval"} & set(code.co_names):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if isinstance(snapshot, dict) and code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()  # Before Python 3.13 the frame keeps this copy, and so would keep its tensors.
    return variables


def _joined(frames: List[types.FrameType]) -> Optional[int]:
    for frame in frames[:3]:
        if frame.f_code.co_name == "join" and frame.f_code.co_filename == threading.__file__:
            return getattr(_variables(frame).get("self"), "ident", None)
    return None


def _has_deadline(frames: List[types.FrameType]) -> bool:
    """From torch 1.3 to 2.14 a loader's iterator keeps its time-out in `_timeout`."""
    fetching = (f for f in frames if f.f_code.co_name == "_get_data" and f.f_code.co_filename.endswith("dataloader.py"))
    return any(getattr(_variables(frame).get("self"), "_timeout", 0) for frame in fetching)


def _turns_in(frame: types.FrameType) -> List[Any]:
    """The only numbers that are taken from the job's variables."""
    code = frame.f_code
    counters = _counters_of(code) if is_users(code.co_filename) else []
    variables = _variables(frame) if counters else {}
    found = (((code.co_filename, line, code.co_name), variables.get(name)) for line, name in counters)
    return [(place, value) for place, value in found if type(value) is int and abs(value) < 1 << 62]


@functools.lru_cache(maxsize=256)
def _counters_of(code: types.CodeType) -> List[Tuple[int, str]]:
    """The line and the first variable of each `for` over a range or an enumeration."""
    lines, found = dict(dis.findlinestarts(code)), []
    line, counts, in_head = 0, False, False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if (lines.get(instruction.offset) or line) != line and not in_head:
            line, counts = lines[instruction.offset] or line, False
        counts |= name in ("LOAD_GLOBAL", "LOAD_NAME") and argument in ("range", "trange", "enumerate")
        if in_head and name.startswith("STORE_"):
            found.append((line, argument[0] if isinstance(argument, tuple) else argument))
        in_head = (name == "FOR_ITER" and counts) or (in_head and name in ("UNPACK_SEQUENCE", "EXTENDED_ARG"))
    return found


def _locks_in(frame: types.FrameType) -> Dict[str, Json]:
    """Follows the names that the function uses through plain dictionaries, so none of the job's code runs."""
    code, found = frame.f_code, {}
    if "/torch/" in code.co_filename or code.co_filename == threading.__file__:
        return {}
    variables = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    variables.update(_variables(frame))
    indexes = {name: value for name, value in variables.items() if type(value) in (int, str)}
    indexes.update({repr(value): value for value in code.co_consts if type(value) in (int, str)})
    queue = [(name, value, 0) for name, value in variables.items()]
    for visits, (name, value, depth) in enumerate(queue):
        lock = _describe_lock(value)
        if lock:
            found[name] = lock
        elif depth < _MAX_DEPTH and visits < _MAX_VISITS:
            queue.extend((name + step, part, depth + 1) for step, part in _parts(value, code.co_names, indexes))
    return found


def _parts(value: Any, names: Any, indexes: Dict[str, Any]) -> List[Any]:
    if type(value) in (list, tuple):
        return [(f"[{text}]", value[i]) for text, i in indexes.items() if type(i) is int and 0 <= i < len(value)]
    if issubclass(type(value), dict):
        return [(f"[{text}]", dict.get(value, key)) for text, key in indexes.items()]
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    spaces = (attributes, vars(type(value)))
    return [("." + name, space[name]) for space in spaces[::-1] for name in names if name in space]


def _describe_lock(value: Any) -> Optional[Json]:
    if type(value) is threading.Condition:
        value = vars(value).get("_lock")
    if type(value) is _LOCK:
        return {"id": id(value), "reentrant": False}
    if type(value) is _RLOCK:
        owner = re.search(r"owner=(\d+)", repr(value))
        return {"id": id(value), "reentrant": True, "owner": (owner and int(owner.group(1))) or None}
    return None
