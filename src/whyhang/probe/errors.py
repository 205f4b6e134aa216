"""Errors that the job caught, parked or died of. Only text and places are kept: an exception holds tensors."""

import atexit
import functools
import logging
import opcode
import os
import re
import signal
import sys
import threading
import time
import traceback
import weakref
from types import CodeType, FrameType
from typing import Any, Dict, List, Optional

from .cells import is_a_cell
from .patching import Function, from_a_signal_handler, harmless, hide_from_dynamo, is_compiling, is_traced, replace
from .state import MAX_FRAMES, STATE, Json, Place, frames_from, is_ours, place_of

MAX_ERRORS = 32
OFTEN = 4
"""The occurrence of an error whose time is kept. If progress followed it, the job has often got over that error."""
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, Warning)
_ROUTINE_MODULES = (
    "torch._dynamo",
    "torch._inductor",
    "torch._subclasses",
    "torch.utils.checkpoint",
    "queue",
    "_queue",
)
_STDLIB = os.path.dirname(os.__file__)
_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSW|CREDENTIAL|_KEY$", re.I)
_RAISE = opcode.opmap["RAISE_VARARGS"]
_MAX_CHAIN = 4
_TRACEBACK_LINE = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.M)
_ROUTINE = 20
"""An error that one instruction has raised this often is only counted."""
_ROUTINE_MESSAGE_S = 0.1
"""How often the message of such an error is read again."""
_BREAKS_FOR_GOOD = re.compile(r"gloo|NCCL|CUDA error")
"""After one of these, the same call fails with other words, such as gloo's "pair closure" after a time-out."""
_MAX_SITES = 1000
_by_site: Dict[Any, Json] = {}
"""The record of the error that each instruction last raised or passed on."""
TROUBLED_TASKS: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The asyncio tasks in which an error was raised. From Python 3.14, asyncio keeps no list of those that have ended."""


@functools.lru_cache(maxsize=8192)
def is_users(file: str) -> bool:
    return is_a_cell(file) or not (file.startswith((_STDLIB, "<")) or "-packages/" in file or is_ours(file))


@harmless
def record_errors(
    error: Optional[BaseException], fate: str, catcher: Optional[FrameType] = None, thread: Optional[int] = None
) -> Optional[Json]:
    if not isinstance(error, Exception):
        return None
    if fate == "fatal":
        record_chain(error)
    if fate != "fatal" and (isinstance(error, _CONTROL_FLOW) or type(error).__module__.startswith(_ROUTINE_MODULES)):
        return None
    if fate == "caught" and isinstance(error, ImportError):
        return None
    workers_stack = _stack_in_a_worker(error)
    stack = workers_stack or _stack_of(error, catcher)
    thread = thread or threading.get_ident()
    key = (type(error).__name__, next((place for place in stack if is_users(place[0])), None))
    known = STATE.errors.pop(key, None)
    # The same exception comes by once for each hook or frame on its way out.
    lately = known is not None and (
        known.get("during") or fate in ("fatal", "ended_task") or time.time() - known["time"] < 0.1
    )
    same = known is not None and known["id"] == id(error) and bool(lately)
    entry = known or {"type": key[0], "count": 0, "fate": None}
    is_news = entry["fate"] != fate and not (same and fate == "caught")
    if is_news or (entry["fate"] == fate and _is_outdated(entry, error)):
        entry.update(fate=fate, stack=stack, explicit=_is_explicit(error))
        _note_message(error, entry)
        entry["by_signal"] = from_a_signal_handler(error, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        entry["from_a_worker"] = bool(workers_stack)
    if not same:
        progress = STATE.steps + STATE.backwards
        survived = entry.get("survived", 0) + (entry.get("progress", progress) != progress)
        entry.update(since=time.time(), during="", chained=False, progress=progress, survived=survived)
    entry.update(count=entry["count"] + (not same), id=id(error), time=time.time(), step=STATE.steps, ident=thread)
    entry["thread"] = getattr(threading._active.get(thread), "name", None)  # type: ignore[attr-defined]
    if fate != "caught" and not entry.get("has_escaped"):  # That its handlers often caught it says nothing of this.
        entry.update(has_escaped=True, survived=0)
        entry.pop("often_since", None)
    if entry["count"] >= OFTEN:
        entry.setdefault("often_since", entry["time"])
    if catcher is not None:
        entry["caught_at"] = place_of(catcher)
    if len(STATE.errors) >= MAX_ERRORS:
        STATE.errors.pop(next(iter(STATE.errors)), None)
    STATE.errors[key] = entry
    STATE.unsaved = True
    is_urgent = "memory" in entry["message"] or (isinstance(error, RuntimeError) and not entry["explicit"])
    is_routine = fate == "parked" and entry["count"] > _ROUTINE  # Each is news again once the last has been read.
    if is_news and not is_routine and (fate != "caught" or not STATE.reporting or is_urgent):
        STATE.save()
    return entry


def uncaught_error() -> Optional[BaseException]:
    """The error with which the main thread has left its program, if it has.

    `sys.last_value` does not say so. Notebooks, test runners and any C call of `PyErr_Print` set it and go on, as
    NumPy's `import_array` does. Only the error that ends the program has come through the outermost frame.
    """
    error = getattr(sys, "last_value", None)
    entry = getattr(sys, "last_traceback", None)
    if error is None or hasattr(sys, "ps1"):  # The interactive prompt outlives its errors.
        return None
    if entry is None:  # A program that does not compile never has a frame.
        programs = map(os.path.abspath, sys.argv[:1])
        is_the_program = isinstance(error, SyntaxError) and os.path.abspath(error.filename or "") in programs
        return error if is_the_program else None
    frame = entry.tb_frame
    is_outermost = frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if is_outermost else None


def record_chain(error: BaseException) -> None:
    """Jobs wrap torch's errors in their own."""
    for _ in range(_MAX_CHAIN):
        earlier = error.__cause__ or error.__context__
        if earlier is None:
            return
        error = earlier
        known = next((entry for entry in list(STATE.errors.values()) if entry["id"] == id(error)), None)
        entry = known if known and known["type"] == type(error).__name__ else record_errors(error, "caught")
        if entry is not None:
            entry["chained"] = True


def _is_explicit(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry is not None and entry.tb_frame.f_code.co_code[entry.tb_lasti] == _RAISE


def _text_of(error: BaseException) -> str:
    try:
        return str(error)[:4000]
    except Exception:
        return ""


def _is_outdated(entry: Json, error: BaseException) -> bool:
    """Whether an error has another message than its record, and is no mere aftermath of the one recorded."""
    if entry.get("progress") == STATE.steps + STATE.backwards and _BREAKS_FOR_GOOD.search(entry["message"]):
        return False
    return bool(hash(_text_of(error)) != entry["text_hash"])


def _note_message(error: BaseException, entry: Json) -> None:
    text = _text_of(error)
    entry.update(message=_without_secrets(text), text_hash=hash(text))


def _without_secrets(message: str) -> str:
    """Programs load credentials into their environment after they start, where the supervisor cannot see them."""
    for name, value in os.environ.copy().items():
        if len(value) >= 6 and value in message and _SECRET_NAME.search(name):
            message = message.replace(value, "<hidden>")
    return message if len(message) <= 1000 else re.sub(r"(?<=\s)\S*$", "", message[:1000]) + "..."


def _stack_in_a_worker(error: BaseException) -> List[Place]:
    """Return the frames of an error that a process pool has just received. They come as the text of its cause."""
    cause = error.__cause__
    if error.__traceback__ is not None or type(cause).__name__ not in ("RemoteTraceback", "_RemoteTraceback"):
        return []
    last_traceback = str(cause).rpartition("Traceback (most recent call last):")[2]
    places = [(file, int(line), function) for file, line, function in _TRACEBACK_LINE.findall(last_traceback)]
    return [place for place in reversed(places) if not is_ours(place[0])][:MAX_FRAMES]


def _stack_of(error: BaseException, catcher: Optional[FrameType]) -> List[Place]:
    inner: List[Place] = []
    entry = error.__traceback__
    if entry is None:
        return [place_of(frame) for frame in frames_from(catcher or sys._getframe())]
    outer = [place_of(frame) for frame in frames_from(entry.tb_frame.f_back)]
    while entry is not None:
        if not is_ours(entry.tb_frame.f_code.co_filename):
            inner.append(place_of(entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return inner[:-101:-1] + outer


def watched(original: Function) -> Function:
    """See what `original` raises. This runs for every module's forward, so nothing else may be added to it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if not is_compiling():
                record_errors(error, "caught")
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    return call


def _watched_module_call(original: Function) -> Function:
    """From torch 2.1, `Module.__call__` only chooses between two methods. Choosing in its place adds no call."""
    if getattr(getattr(original, "__code__", None), "co_names", None) != ("_compiled_call_impl", "_call_impl"):
        return watched(original)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._compiled_call_impl is None:
                return self._call_impl(*args, **kwargs)
            return original(self, *args, **kwargs)
        except Exception as error:
            if not is_compiling():
                record_errors(error, "caught")
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    return call


def _on_any_raise(code: CodeType, offset: int, error: BaseException) -> None:
    """asyncio ends and cancels its tasks by raising, so those take the shortest way out."""
    kind = type(error)
    if kind is not StopIteration and issubclass(kind, Exception):
        try:
            _on_raise(code, offset, error)
        except RecursionError:  # It would replace the job's error.
            pass


@harmless
def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    """The job's frame is three out from here, past the guard and the callback."""
    # Libraries raise and catch thousands of errors among themselves. Of those, only a lack of memory matters.
    if isinstance(error, (RuntimeError, MemoryError)) and _is_memory(error):
        record_errors(error, "caught", sys._getframe(3))
    elif is_users(code.co_filename):
        site = (STATE.pid, code.co_filename, code.co_firstlineno, offset, type(error).__name__)
        entry = _by_site.get(site)
        if entry is not None and entry["count"] >= _ROUTINE:
            if entry["site"] == site:  # The frames further out see the same error again.
                entry["count"] += 1
                entry["time"] = time.time()
                entry["step"] = STATE.steps
                STATE.unsaved = True
                _refresh_routine_message(error, entry)
            return
        if entry is not None and entry["site"] == site:
            entry["id"] = None  # This is a new occurrence, though in a tight loop it has the id of the last.
        entry = record_errors(error, "caught", sys._getframe(3))
        if entry is not None:
            _note_task()
            entry.setdefault("site", site)
            if len(_by_site) > _MAX_SITES:
                _by_site.clear()
            _by_site[site] = entry


def _refresh_routine_message(error: BaseException, entry: Json) -> None:
    """Reading a message costs many times what counting an error does."""
    if entry["time"] - entry.get("read_at", 0) < _ROUTINE_MESSAGE_S:
        return
    entry["read_at"] = entry["time"]
    if entry["fate"] == "caught" and _is_outdated(entry, error):
        _note_message(error, entry)


@harmless
def _note_task() -> None:
    asyncio = sys.modules.get("asyncio")
    task = asyncio.current_task() if asyncio and getattr(asyncio, "_get_running_loop", bool)() else None
    if task is not None:
        TROUBLED_TASKS.add(task)


def _is_memory(error: BaseException) -> bool:
    text = error.args[0] if error.args else ""
    return "Memory" in type(error).__name__ or (isinstance(text, str) and "memory" in text)


def _monitor_raises(callback: Function) -> bool:
    """Make this our one callback for raises. Returns False before Python 3.12, or if both free ids are taken."""
    monitoring = getattr(sys, "monitoring", None)
    usable = [tool for tool in (4, 3) if monitoring and monitoring.get_tool(tool) in (None, "whyhang")]
    if not monitoring or not usable:
        return False
    hide_from_dynamo(callback, with_callees=True)
    if monitoring.get_tool(usable[0]) is None:
        monitoring.use_tool_id(usable[0], "whyhang")
    monitoring.register_callback(usable[0], monitoring.events.RAISE, callback)
    monitoring.set_events(usable[0], monitoring.events.RAISE)
    return True


def _on_raise_without_torch(code: CodeType, offset: int, error: BaseException) -> None:
    kind = type(error)
    if kind is not StopIteration and issubclass(kind, Exception):
        try:
            _note_task()
        except RecursionError:  # It would replace the job's error.
            pass


@harmless
def watch_troubled_tasks() -> None:
    """Fill `TROUBLED_TASKS` in a process without torch, such as a driver or a server."""
    if sys.version_info >= (3, 14) and not STATE.has_torch and _monitor_raises(_on_raise_without_torch):
        atexit.register(stop_watching_caught_errors)


@harmless
def watch_caught_errors(torch: Any) -> None:
    if _monitor_raises(_on_any_raise):
        return
    replace(torch.nn.Module, "__call__", _watched_module_call)
    replace(logging.Logger, "isEnabledFor", _seeing_logged_errors)
    replace(getattr(torch.cuda, "OutOfMemoryError", None), "__init__", _seeing_its_creation)
    for owner, name in ((torch.cuda, "empty_cache"), (torch.nn.Module, "zero_grad"), (traceback, "format_exc")):
        replace(owner, name, _seeing_handled_errors)
    replace(torch.optim.Optimizer, "zero_grad", _seeing_handled_errors)
    replace(traceback, "print_exc", _seeing_handled_errors)


@harmless
def stop_watching_caught_errors() -> None:
    """While the interpreter takes itself apart, a callback could fail, and that would replace the job's error."""
    monitoring = getattr(sys, "monitoring", None)
    for tool in (4, 3):
        if monitoring and monitoring.get_tool(tool) == "whyhang":
            monitoring.set_events(tool, 0)


@harmless
def _record_handled_errors() -> None:
    _, error, entry = sys.exc_info()
    if entry is not None and is_users(entry.tb_frame.f_code.co_filename):
        record_errors(error, "caught", entry.tb_frame)


def _seeing_handled_errors(original: Function) -> Function:
    """What a handler calls to tidy up. This shows errors that crossed no module, such as those of a loss function."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_traced() and sys.exc_info()[1] is not None and not is_compiling():
            _record_handled_errors()
        return original(*args, **kwargs)

    return call


def _seeing_logged_errors(original: Function) -> Function:
    """A handler often logs what it caught, and often to a logger that is muted on every rank but the first."""

    info = logging.INFO

    def is_enabled_for(self: Any, level: int) -> Any:
        if level >= info and not is_traced() and sys.exc_info()[1] is not None and not is_compiling():
            _record_handled_errors()
        return original(self, level)

    return is_enabled_for


def _seeing_its_creation(original: Function) -> Function:
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        record_errors(self, "caught")

    return init
