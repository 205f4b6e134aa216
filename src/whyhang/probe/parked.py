"""Errors that the standard library or torch catches on the job's behalf, and stores or only prints.

The private names here are those of CPython 3.6 to 3.14.
"""

import concurrent.futures
import multiprocessing.pool
import multiprocessing.queues
import sys
import threading
import time
import traceback
from typing import Any

from .errors import OFTEN, record_errors
from .patching import Function, harmless, replace
from .reach import note_reach
from .state import STATE


@harmless
def _note_stored(error: Any) -> None:
    note_reach(record_errors(error, "parked"), error)


@harmless
def _note_read(error: BaseException) -> None:
    """A stored error is being raised in whoever asked for the result, so it is parked no longer."""
    latest_first = reversed(list(STATE.errors.values()))  # An earlier error may have had the same id.
    entry = next((entry for entry in latest_first if entry["id"] == id(error)), None)
    if entry is None or entry["fate"] != "parked" or entry["type"] != type(error).__name__:
        return
    ident = threading.get_ident()
    entry.update(fate="caught", ident=ident, time=time.time(), step=STATE.steps)
    entry["thread"] = getattr(threading._active.get(ident), "name", None)  # type: ignore[attr-defined]
    STATE.unsaved = True
    if not STATE.answering and entry["count"] <= OFTEN:
        STATE.save()


@harmless
def _note_printed() -> None:
    """A child of `multiprocessing` prints the error that it dies of, whichever `run` method it has."""
    _, error, entry = sys.exc_info()
    if entry is not None and entry.tb_frame.f_code.co_filename.endswith("multiprocessing/process.py"):
        record_errors(error, "fatal")


def _dropping_an_item(original: Function) -> Function:
    """A queue's feeder thread asks this when it cannot send an item. If its process is exiting, it prints nothing."""

    def is_exiting() -> Any:
        exits = original()
        error = sys.exc_info()[1]
        if not (exits and isinstance(error, OSError)):  # The pipe may be closed by then.
            record_errors(error, "dropped")
        return exits

    return is_exiting


def _wrapping_a_workers_error(original: Function) -> Function:
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        record_errors(sys.exc_info()[1], "parked")
        original(self, *args, **kwargs)

    return init


def _storing_in_a_future(original: Function) -> Function:
    def set_exception(self: Any, exception: Any) -> Any:
        _note_stored(exception)
        return original(self, exception)

    return set_exception


def _storing_in_a_pools_result(original: Function) -> Function:
    def store(self: Any, index: Any, outcome: Any) -> Any:
        succeeded, value = outcome
        if not succeeded:
            record_errors(value, "parked")
        return original(self, index, outcome)

    return store


def _reading(original: Function) -> Function:
    def read(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            _note_read(error)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            del args  # The future holds the error, which holds this frame. That cycle would keep tensors alive.

    return read


def _printing(original: Function) -> Function:
    def print_exception(*args: Any, **kwargs: Any) -> Any:
        _note_printed()
        return original(*args, **kwargs)

    return print_exception


def _ending_a_thread(original: Function) -> Function:
    def hook(*args: Any) -> Any:
        error: Any = sys.exc_info()[1]
        note_reach(record_errors(error, "ended_thread"), error)
        return original(*args)

    return hook


@harmless
def watch_parked_errors(torch: Any) -> None:
    pool = multiprocessing.pool
    replace(getattr(torch._utils, "ExceptionWrapper", None), "__init__", _wrapping_a_workers_error)
    replace(concurrent.futures.Future, "set_exception", _storing_in_a_future)
    replace(concurrent.futures.Future, "_Future__get_result", _reading)
    for kind in (pool.ApplyResult, pool.MapResult, pool.IMapIterator, pool.IMapUnorderedIterator):
        replace(kind, "_set", _storing_in_a_pools_result)
    for kind, method in ((pool.ApplyResult, "get"), (pool.IMapIterator, "next"), (pool.IMapIterator, "__next__")):
        replace(kind, method, _reading)
    replace(multiprocessing.queues, "is_exiting", _dropping_an_item)
    replace(traceback, "print_exception", _printing)
    replace(threading, "excepthook" if hasattr(threading, "excepthook") else "_format_exc", _ending_a_thread)
