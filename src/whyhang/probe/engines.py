"""Following an inference engine: its steps, the objects that hold its requests, and its workers' calls.

A step is progress only if it computes tokens. An engine's loop also turns while it can schedule nothing.
What runs at each step has cold caches, in which every function costs microseconds. So it calls as few as it can.
"""

import contextlib
import functools
import os
import sys
import time
import weakref
from types import FunctionType
from typing import Any, Callable, Dict, List, cast

from .call_errors import run_seeing_errors, watch_logged_errors
from .engine_rows import MISFITS, library_of, switch_off
from .engine_table import ROWS, SENT_AS_CODE, Row
from .errors import is_users, watched
from .first_log import UNWRITTEN, write_firsts
from .gloo_hooks import put_gloo_hooks_back, take_gloo_hooks_off
from .layer_hooks import add_layer_hook, put_layer_hooks_back, take_layer_hooks_off
from .library_collectives import recording, recording_beside
from .patching import Function, harmless, hide_from_dynamo
from .reporter import start_reporting
from .state import STATE, Json

_MAX_NAMES = 1000
_TRIAL_STEPS = 16
"""How many of a worker's steps show whether its model calls torch's collectives."""


def _join(row: Row) -> None:
    STATE.engine.library = library_of(row)
    if not STATE.reporting:
        start_reporting()


def _count_step(tokens: int) -> None:
    engine = STATE.engine
    if not tokens:
        engine.steps = engine.steps or 0
        engine.empty_steps += 1
        engine.empty_step_at = time.time()
        return
    engine.steps = (engine.steps or 0) + 1
    engine.tokens += tokens
    engine.empty_steps = 0
    engine.empty_step_at = None
    if engine.only_serves:  # Elsewhere a step is an optimizer's.
        if UNWRITTEN:
            write_firsts()
        STATE.steps += 1


def _stepping(row: Row, original: Function) -> Function:
    read_tokens = row.read

    def step(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            if "steps" not in STATE.unmatched:
                _count_step(read_tokens(*args, **kwargs))
        except MISFITS:
            switch_off(row)
        if STATE.engine.library is None:
            _join(row)
        return result

    return step


@harmless
def _note_control_calls(row: Row, args: Any, kwargs: Json) -> None:
    """Calls that go on while the engine can schedule nothing get no request any further."""
    engine = STATE.engine
    was_just_empty = engine.empty_step_at is not None and time.time() - engine.empty_step_at < 1
    engine.control_calls += not was_just_empty


@harmless
def _note_engine_loop(row: Row, args: Any, kwargs: Json) -> None:
    STATE.engine.only_serves = True
    watch_logged_errors()
    _join(row)


@harmless
def _note_holders_of_requests(row: Row, args: Any, kwargs: Json) -> None:
    living = [(own, reference) for own, reference in STATE.engine.instances if reference() is not None]
    STATE.engine.instances = [*living, (row, weakref.ref(args[0]))]
    _join(row)


def _after(note: Function, row: Row, original: Function) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        note(row, args, kwargs)
        return result

    return method


def _controlling(row: Row, original: Function) -> Function:
    """With one worker the call runs in this process, and the engine only passes its error's text to the client."""
    return watched(_after(_note_control_calls, row, original))


@harmless
def _note_new_worker_calls(row: Row, name: str, args: Any, kwargs: Json) -> bool:
    """Return whether the calls of this name run the user's code."""
    STATE.engine.only_serves = True
    watch_logged_errors()
    _join(row)
    code = None
    with contextlib.suppress(*MISFITS):
        code = row.function(name, *args, **kwargs).__code__
    is_the_users = name == SENT_AS_CODE or (code is not None and is_users(code.co_filename))
    if len(STATE.engine.is_the_users) < _MAX_NAMES:
        STATE.engine.is_the_users[name] = is_the_users
    return is_the_users


def _switch_stepping() -> None:
    STATE.engine.is_stepping = not STATE.engine.is_stepping
    if STATE.engine.is_stepping:
        take_layer_hooks_off()
        if STATE.engine.steps_call_torch:
            take_gloo_hooks_off()
    else:
        put_layer_hooks_back()
        put_gloo_hooks_back()


def _note_a_trial_step(calls: int) -> None:
    """`calls` is how many of torch's collectives the step made."""
    engine = STATE.engine
    engine.trial_calls += calls
    if engine.steps == _TRIAL_STEPS and engine.trial_calls > _TRIAL_STEPS:
        engine.steps_call_torch = True
        take_gloo_hooks_off()


def _taking_calls(row: Row, original: Function) -> Function:
    read_call = row.read
    parts_of_a_step = row.parts_of_a_step

    def take_call(*args: Any, **kwargs: Any) -> Any:
        try:
            name, tokens = read_call(*args, **kwargs)
        except MISFITS:
            switch_off(row)
            name = None
        engine = STATE.engine
        if (name in parts_of_a_step) is not engine.is_stepping:
            _switch_stepping()
        if name is None:
            return original(*args, **kwargs)
        is_the_users = engine.is_the_users.get(name)
        if is_the_users is None:
            is_the_users = _note_new_worker_calls(row, name, args, kwargs)
        engine.calls_begun += 1
        engine.call = name
        engine.call_began_at = time.time()
        engine.is_in_call = True
        calls_before = STATE.calls
        try:
            if is_the_users and tokens is None:
                return run_seeing_errors(original, args, kwargs)
            result = original(*args, **kwargs)
        finally:
            engine.is_in_call = False
        if tokens is not None:  # A step that a signal's handler has ended is no progress.
            _count_step(tokens)
            if tokens and (engine.steps or 0) <= _TRIAL_STEPS:
                _note_a_trial_step(STATE.calls - calls_before)
        return result

    return take_call


_WRAPPERS: Dict[str, Callable[[Row, Function], Function]] = {
    "steps": _stepping,
    "control_calls": _controlling,
    "loop": functools.partial(_after, _note_engine_loop),
    "calls": _taking_calls,
    "collectives": recording,
    "side_collectives": recording_beside,
}
_HOLDING = functools.partial(_after, _note_holders_of_requests)


@harmless
def _watch_an_engine(name: str) -> None:
    """Wrap the methods of a module that has been imported. Several rows may wrap one method."""
    for row in ROWS:
        if row.module != name:
            continue
        kind_name, _, method = row.method.partition(".")
        kind = vars(sys.modules[name]).get(kind_name)
        original = vars(kind).get(method) if isinstance(kind, type) else None
        if not isinstance(original, FunctionType):
            switch_off(row)
            continue
        wrapper = functools.wraps(original)(_WRAPPERS.get(row.part, _HOLDING)(row, original))
        hide_from_dynamo(wrapper, with_callees=False)
        setattr(kind, method, wrapper)
        if row.is_of_layers:
            add_layer_hook(row, cast(type, kind), method, original, wrapper)
    if STATE.unsaved:
        STATE.save()


def _exists(module: str, folders: List[str]) -> bool:
    """Whether a library has a module. Asking importlib would import the packages above it."""
    paths = [os.path.join(folder, *module.split(".")[1:]) for folder in folders]
    return any(os.path.isdir(path) or os.path.exists(path + ".py") for path in paths)


def install(library: str, when_imported: Callable[[str, Callable[[], None]], None]) -> None:
    rows = [row for row in ROWS if library_of(row) == library]
    folders = list(vars(sys.modules[library]).get("__path__", ()))
    if not folders:  # A project may have a module of that name.
        return
    for row in rows:
        if not _exists(row.module, folders):
            switch_off(row)
    for module in sorted({row.module for row in rows}):
        when_imported(module, functools.partial(_watch_an_engine, module))
    if STATE.unsaved:
        STATE.save()
