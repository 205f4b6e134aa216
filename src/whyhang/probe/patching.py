"""Changing other people's functions so that neither they nor torch.compile notice."""

import functools
import importlib
import sys
from types import FunctionType
from typing import Any, Callable, Iterable, List, Tuple, TypeVar, cast

from .state import STATE, is_ours

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
_to_hide: List[Tuple[Function, bool]] = []
"""A server or a Ray worker may have the probe before it has torch."""


def replace(owner: Any, name: str, make: Callable[[Function], Function]) -> None:
    """Put `make(original)` in the place of a function or method, if there is one and it is not ours already."""
    original = None if owner is None else getattr(owner, name, None)
    if original is None or getattr(original, "_whyhang", False):
        return
    wrapper: Any = functools.wraps(original)(make(original))
    wrapper._whyhang = True
    hide_from_dynamo(wrapper, with_callees=False)
    setattr(owner, name, wrapper)


def swap(owner: type, name: str, present: Any, wanted: Any) -> bool:
    """Exchange a method, unless the job has put its own there meanwhile. Return whether it was exchanged."""
    if vars(owner).get(name) is not present:
        return False
    setattr(owner, name, wanted)
    return True


def harmless(function: F) -> F:
    """Guard what the probe does on the job's threads: a failure switches that part off and becomes a gap."""
    part = function.__name__.strip("_").replace("_", " ")

    def guarded(*args: Any) -> Any:
        if part in STATE.failures:
            return None
        try:
            return function(*args)
        except (RecursionError, MemoryError):
            return None
        except Exception as error:
            if from_a_signal_handler(error):
                raise
            STATE.fail(part, error)
            return None

    hide_from_dynamo(guarded, with_callees=True)
    hide_from_dynamo(function, with_callees=True)
    return cast(F, guarded)


def from_a_signal_handler(error: BaseException, numbers: Iterable[int] = range(1, 32)) -> bool:
    """A handler runs on top of whatever the main thread executes, and what it raises is meant for the job."""
    # In Python 3.7, `signal.getsignal` leaves a reference cycle, which would keep the error and so its tensors.
    get_handler = importlib.import_module("_signal").getsignal
    handlers = [getattr(handler, "func", handler) for handler in map(get_handler, numbers)]
    functions = handlers + [vars(kind).get("__call__") for handler in handlers for kind in type(handler).__mro__]
    codes = {getattr(function, "__code__", None) for function in functions}
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code not in codes:
        entry = entry.tb_next
    return entry is not None


def hide_from_dynamo(function: Function, with_callees: bool) -> None:
    if not STATE.has_torch:
        _to_hide.append((function, with_callees))
        return
    frames = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    if frames is None:
        return
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)


@harmless
def hide_the_probe_from_dynamo() -> None:
    """Up to torch 2.6, dynamo compiles what a hidden function calls, so each function has to be hidden."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
    for module in modules:
        if "is_compiling" in vars(module):
            vars(module)["is_compiling"] = _find_is_compiling()
        if "is_traced" in vars(module):
            vars(module)["is_traced"] = _find_is_traced()
    while _to_hide:
        hide_from_dynamo(*_to_hide.pop())
    frames = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        return
    found = [value for module in modules for value in vars(module).values()]
    found += [value for kind in found if isinstance(kind, type) for value in vars(kind).values()]
    for value in found:
        if isinstance(value, FunctionType) and is_ours(value.__code__.co_filename):
            hide_from_dynamo(value, with_callees=True)


def _never() -> bool:
    return False


def _find_is_compiling() -> Callable[[], bool]:
    """Dynamo knows these by name, and traces only the branch in which they are true."""
    found = (getattr(sys.modules.get(name), "is_compiling", None) for name in ("torch.compiler", "torch._utils"))
    return next(filter(None, found), _never)


def _find_is_traced() -> Callable[[], bool]:
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None) or _find_is_compiling()


is_compiling: Callable[[], bool] = _never
is_traced: Callable[[], bool] = _never
"""Whether dynamo is reading this very call. That takes one function, and `is_compiling` takes two (torch 2.13)."""
