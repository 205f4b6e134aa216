"""Whether a function's loops get on. What their heads read is reduced to a hash, which never enters the evidence."""

import collections
import dis
import functools
import types
from typing import Any, Dict, List, Optional, Tuple

from .errors import is_users
from .frame_locals import variables_of

_Names = Dict[int, List[Tuple[str, ...]]]
"""The variables of each line, each with the attributes that are read from it."""

_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_VALUES = (int, float, str, bytes)
_PLAIN_ATTRIBUTES = (types.GetSetDescriptorType, types.MemberDescriptorType)
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_UNPACKING = ("UNPACK_SEQUENCE", "UNPACK_EX", "EXTENDED_ARG")
_MAX_PARTS = 8
_HANDS_OUT_ITEMS = ("futures/thread.py", "futures/process.py", "multiprocessing/pool.py", "data/_utils/fetch.py")


def loop_marks_in(frame: types.FrameType) -> List[Any]:
    """Return, for each line that may be the head of a loop, a number that changes as the loop gets on.

    Bytecode does not tell a `while` from an `if`. The supervisor does that, from the source.
    """
    code = frame.f_code
    if not is_users(code.co_filename):
        return []
    targets, tested = _names_of(code)
    variables = collections.ChainMap(variables_of(frame), frame.f_globals) if targets or tested else {}
    marks = []
    for line in sorted({*targets, *tested}):
        if line in targets:
            state = [_identity(_look_up(variables, name)) for name in targets[line]]
        else:
            state = [_amount(_look_up(variables, name)) for name in tested[line]]
        marks.append(((code.co_filename, line, code.co_name), hash(tuple(state))))
    return marks


def task_mark_in(frames: List[types.FrameType]) -> Optional[int]:
    """A number that changes when a pool or a loader gives the job's code its next item.

    It is a hash of that call's arguments. `frames` are a thread's, innermost first.
    """
    for depth, caller in enumerate(frames[1:]):
        frame = frames[depth]
        code = frame.f_code
        if is_users(code.co_filename) and caller.f_code.co_filename.endswith(_HANDS_OUT_ITEMS):
            variables = variables_of(frame)
            return hash(tuple(_identity(variables.get(name)) for name in code.co_varnames[: code.co_argcount]))
    return None


def _look_up(variables: Any, name: Tuple[str, ...]) -> Any:
    """Through plain dictionaries, so that none of the job's code runs. It ends at the last part that is found."""
    value = variables.get(name[0])
    for attribute in name[1:]:
        if not any(type(vars(kind).get("__dict__")) in _PLAIN_ATTRIBUTES for kind in type(value).__mro__):
            break
        value = object.__getattribute__(value, "__dict__").get(attribute, value)
    return value


def _identity(item: Any) -> Any:
    """Identify the item that a `for` has taken. A new object may get the last one's address, so contents count too."""
    if type(item) in _VALUES:
        return item
    parts = item[:_MAX_PARTS] if type(item) in (tuple, list) else ()
    if type(item) is dict:
        parts = list(item.values())[:_MAX_PARTS]
    return (id(item), *(part for part in parts if type(part) in _VALUES))


def _amount(value: Any) -> Any:
    """Measure what a `while` tests: a count, or the length of a list of things to do."""
    if type(value) is int:
        return value
    return len(value) if type(value) in _CONTAINERS else 0


@functools.lru_cache(maxsize=256)
def _names_of(code: types.CodeType) -> Tuple[_Names, _Names]:
    """What each `for` assigns to, and what each line with a test reads. From CPython 3.6 to 3.14."""
    starts = dict(dis.findlinestarts(code))
    targets: _Names = {}
    read: _Names = {}
    with_a_test = set()
    line = 0
    head = None
    follows_a_name = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        argument = instruction.argval
        line = starts.get(instruction.offset) or line
        names = argument if isinstance(argument, tuple) else (argument,)  # From 3.13, two at once.
        if head is not None and operation.startswith("STORE_"):
            stored = names[:1] if "LOAD" in operation else names
            targets.setdefault(head, []).extend((name,) for name in stored)
        elif operation not in _UNPACKING:
            head = line if operation == "FOR_ITER" else None
        if operation.startswith(_LOADS):
            read.setdefault(line, []).extend((name,) for name in names)
            follows_a_name = True
        elif operation == "LOAD_ATTR" and follows_a_name and line in read:
            read[line][-1] += (argument,)
        else:
            follows_a_name = False
        if operation.startswith("POP_JUMP"):
            with_a_test.add(line)
    return targets, {line: names for line, names in read.items() if line in with_a_test}
