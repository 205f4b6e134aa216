"""Collectives that a library makes by itself, past torch's process groups. They join the probe's own history.

To record a size and a call site takes tens of microseconds with cold caches, so calls that come fast are only counted.
One that a thread is still in gets both when a snapshot is taken. For a model's steps, see `layer_hooks.py`.
"""

import sys
import weakref
from threading import get_ident
from time import time
from typing import Any, Dict, Optional

from .call_stacks import stack_from
from .engine_rows import is_on, read
from .engine_table import Row
from .group_logs import Log
from .patching import Function, harmless, is_traced
from .recorder import NO_ENTRY, RECORDER, SYNCHRONOUS, Entry, describe
from .side_groups import record_calls_through_stores, record_side_communicators
from .state import STATE

_logs: "weakref.WeakKeyDictionary[Any, Log]" = weakref.WeakKeyDictionary()
_logs_by_id: Dict[int, Log] = {}
"""The same, for the calls that cannot afford a weak reference."""


def _open_log(row: Row, communicator: Any) -> Optional[Log]:
    group = read(row, communicator)
    torch_name = getattr(group and group.torch_group, "group_name", None)
    if torch_name is None or torch_name not in STATE.members:
        return None
    name = str(group.name or f"{group.backend}:{torch_name}")
    if name not in RECORDER.logs:
        RECORDER.logs[name] = Log(name, name, group.backend, trials=0)
        RECORDER.logs[name].is_a_librarys = True
        STATE.members[name] = STATE.members[torch_name]
        STATE.unsaved = True
    _logs[communicator] = _logs_by_id[id(communicator)] = RECORDER.logs[name]
    weakref.finalize(communicator, _logs_by_id.pop, id(communicator), None).atexit = False
    return RECORDER.logs[name]


@harmless
def _record_a_librarys_collectives(row: Row, communicator: Any, args: Any) -> Optional[Entry]:
    data = args[row.place] if row.place is not None and row.place < len(args) else None
    log = _logs.get(communicator)
    if log is None or RECORDER.logs.get(log.name) is not log:  # The process may have joined another world.
        log = _open_log(row, communicator)
    if log is None and row.serves_side_groups:
        return record_side_communicators(communicator, row.op, data, args[1:])
    if log is None or not is_on(row) or (row.is_of_layers and STATE.engine.is_stepping):
        return None
    if log.backend not in SYNCHRONOUS:
        RECORDER.on_device = True
        STATE.captured_collectives |= bool(STATE.capturing)
        if STATE.captured_collectives:  # Nothing sees a graph's replays, so there is no counting from here on.
            return None
    stack = stack_from(sys._getframe(3))  # Past the guard and the wrapper.
    entry = Entry(log, row.op)
    entry.call = (*describe(row.op, data), stack)
    entry.seq = log.issued = log.issued + 1
    log.recent.append(entry.call)
    STATE.engine.details_left -= 1
    return entry


def recording(row: Row, original: Function) -> Function:
    brief_call = (row.op, None, None, ())
    place = row.place
    is_of_layers = row.is_of_layers

    def collective(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(self, *args, **kwargs)
        engine = STATE.engine
        log = _logs_by_id.get(id(self))
        if log is not None and is_of_layers and engine.is_stepping:  # A peer's hook may be off.
            return original(self, *args, **kwargs)
        if log is not None and (engine.is_stepping or engine.details_left <= 0) and not STATE.capturing:
            log.issued += 1
            log.recent.append(brief_call)
            log.open_call = (get_ident(), time(), brief_call, args, place)
            try:
                return original(self, *args, **kwargs)
            finally:
                log.open_call = None
        entry = _record_a_librarys_collectives(row, self, args)
        if entry is None:
            return original(self, *args, **kwargs)
        with entry:
            return original(self, *args, **kwargs)

    return collective


def recording_beside(row: Row, original: Function) -> Function:
    def collective(self: Any, *args: Any, **kwargs: Any) -> Any:
        data = args[row.place] if row.place is not None and row.place < len(args) else None
        with record_calls_through_stores(self, row.op, data, args[1:] or [kwargs.get("src")]) or NO_ENTRY:
            return original(self, *args, **kwargs)

    return collective
