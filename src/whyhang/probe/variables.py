"""Reading the variables of a frame that stands still: which objects its locks are, and how far its loops have come."""

import dis
import functools
import re
import threading
import types
from typing import Any, Dict, List, Optional, Tuple

from .errors import is_users
from .frame_locals import variables_of
from .state import Json

_LOCK = type(threading.Lock())
_RLOCK = type(threading.RLock())
_MAX_DEPTH = 3
_MAX_VISITS = 400


def local_of(frames: List[types.FrameType], file: str, functions: str, name: str) -> Any:
    """A variable of the innermost call of one of a library's functions."""
    for frame in frames:
        if frame.f_code.co_filename.endswith(file) and frame.f_code.co_name in functions.split():
            return variables_of(frame).get(name)
    return None


def is_of(value: Any, *modules: str) -> bool:
    """Unlike `isinstance`, this needs no import, and asks a proxy nothing."""
    return any(kind.__module__ in modules for kind in type(value).__mro__)


def iterations_in(frame: types.FrameType) -> List[Any]:
    """The only numbers that are taken from the job's variables."""
    code = frame.f_code
    counters = _counters_of(code) if is_users(code.co_filename) else []
    variables = variables_of(frame) if counters else {}
    found = (((code.co_filename, line, code.co_name), variables.get(name)) for line, name in counters)
    return [(place, value) for place, value in found if type(value) is int and abs(value) < 1 << 62]


@functools.lru_cache(maxsize=256)
def _counters_of(code: types.CodeType) -> List[Tuple[int, str]]:
    """The line and the first variable of each `for` over a range or an enumeration."""
    lines = dict(dis.findlinestarts(code))
    found = []
    line = 0
    counts = False
    in_head = False
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        argument = instruction.argval
        if (lines.get(instruction.offset) or line) != line and not in_head:
            line = lines[instruction.offset] or line
            counts = False
        counts |= name in ("LOAD_GLOBAL", "LOAD_NAME") and argument in ("range", "trange", "enumerate")
        if in_head and name.startswith("STORE_"):
            found.append((line, argument[0] if isinstance(argument, tuple) else argument))
        in_head = (name == "FOR_ITER" and counts) or (in_head and name in ("UNPACK_SEQUENCE", "EXTENDED_ARG"))
    return found


def locks_in(frame: types.FrameType) -> Dict[str, Json]:
    """Follows the names that the function uses through plain dictionaries, so none of the job's code runs."""
    code = frame.f_code
    found = {}
    if "/torch/" in code.co_filename or code.co_filename == threading.__file__:
        return {}
    variables = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    variables.update(variables_of(frame))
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
    if type(value) is _LOCK or is_of(value, "asyncio.locks", "asyncio.queues", "_asyncio"):
        return {"id": id(value), "reentrant": False}
    if type(value) is _RLOCK:
        owner = re.search(r"owner=(\d+)", repr(value))
        return {"id": id(value), "reentrant": True, "owner": (owner and int(owner.group(1))) or None}
    return None
