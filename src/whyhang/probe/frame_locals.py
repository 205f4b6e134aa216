"""Reading the variables of another thread's frame, or of a task's, and leaving the frame as it was.

Up to CPython 3.12, `frame.f_locals` is a write. It refills one dictionary that the frame keeps and that the job may
hold too. That copy keeps tensors alive, and a tracer or profiler copies it back into the variables. So a function's
variables are read one by one instead.
"""

import ctypes
import inspect
import sys
from types import CodeType, FrameType
from typing import Any, Dict, Iterator, Tuple

_WORD = ctypes.sizeof(ctypes.c_void_p)
# The process's memory as two arrays. They begin at the second word, since ctypes refuses a null pointer.
_ADDRESSES = ctypes.cast(_WORD, ctypes.POINTER(ctypes.c_size_t))
_OBJECTS = ctypes.cast(_WORD, ctypes.POINTER(ctypes.py_object))


class _InterpreterFrame(ctypes.Structure):
    """The start of an interpreter frame, from `pycore_frame.h` of CPython 3.11."""

    _fields_ = (
        ("pointers", ctypes.c_void_p * 8),
        ("stacktop", ctypes.c_int),
        ("is_entry", ctypes.c_bool),
        ("owner", ctypes.c_char),
        ("localsplus", ctypes.c_void_p),
    )


def variables_of(frame: FrameType) -> Dict[str, Any]:
    """A copy of those that have a value. The interpreter must have a GIL."""
    if sys.implementation.name != "cpython":
        return {}
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A module or a class, whose variables are a dictionary.
        namespace = frame.f_locals
        return dict(namespace) if type(namespace) is dict else {}
    if sys.version_info >= (3, 13):  # It is a view.
        return dict(frame.f_locals)
    return dict(_by_name(frame) if sys.version_info >= (3, 12) else _by_slot(frame))


def _names_of(code: CodeType) -> Tuple[str, ...]:
    """Return the variables in the order of their slots. From Python 3.11, an argument that is a cell has one slot."""
    names = code.co_varnames + code.co_cellvars + code.co_freevars
    return tuple(dict.fromkeys(names)) if sys.version_info >= (3, 11) else names


def _by_name(frame: FrameType) -> Iterator[Tuple[str, Any]]:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    get_variable = signature(("PyFrame_GetVar", ctypes.pythonapi))
    for name in _names_of(frame.f_code):
        try:
            yield name, get_variable(frame, name)
        except NameError:  # It has no value.
            continue


def _by_slot(frame: FrameType) -> Iterator[Tuple[str, Any]]:
    """CPython 3.6 to 3.11 have no call for this. These are the slots that `f_locals` would read."""
    code = frame.f_code
    cells = code.co_cellvars + code.co_freevars
    for slot, name in enumerate(_names_of(code)):
        try:
            value = _in_slot(frame, slot)
            is_in_a_cell = name in cells and type(value).__name__ == "cell"
            yield name, value.cell_contents if is_in_a_cell else value
        except ValueError:  # The slot or its cell is empty.
            continue


def _in_slot(frame: FrameType, slot: int) -> Any:
    if sys.version_info < (3, 11):  # The frame ends in its slots, of which its type's size includes the first.
        first = id(frame) + FrameType.__basicsize__ - _WORD
        return _OBJECTS[first // _WORD + slot - 1]
    f_frame = (id(frame) + object.__basicsize__ + _WORD) // _WORD - 1  # It follows the header and `f_back`.
    offset = _InterpreterFrame.localsplus.offset // _WORD + slot - 1
    # The slots move when the function returns. With no call between the two reads, no other thread can run.
    return _OBJECTS[_ADDRESSES[f_frame] // _WORD + offset]
