"""The error that a thread is handling when it waits or leaves. One that is held up in a `finally` is never printed."""

import sys
import threading
from typing import Any, Optional

from .errors import record_chain, record_errors
from .patching import Function, harmless
from .state import STATE

_MAX_COLLECTIVES = 8
"""The most collectives in a clean-up. After more, or after a step, the job is simply running inside a handler."""


@harmless
def note_handling(error: Optional[BaseException], during: str, thread: int, collectives: int) -> None:
    seen = STATE.handling.get(thread)
    progress = (STATE.steps, STATE.backwards)
    if seen is not None and seen["id"] != id(error):
        # An error that is replaced by one raised in its own clean-up is still the first thing that went wrong.
        if error is None or id(error.__context__) != seen["id"]:
            _mark(seen["entry"], "")
        seen = None
        del STATE.handling[thread]
    if error is None or error.__traceback__ is None:
        return
    if seen is None:
        record_chain(error)
        entry = record_errors(error, "caught", error.__traceback__.tb_frame, thread)
        seen = STATE.handling[thread] = {"id": id(error), "entry": entry, "progress": progress, "collectives": 0}
    seen["collectives"] += collectives
    is_fresh = seen["progress"] == progress and seen["collectives"] <= _MAX_COLLECTIVES
    if seen["entry"] is not None and seen["entry"]["during"] != "leaving":
        _mark(seen["entry"], during if is_fresh else "")


def _mark(entry: Any, during: str) -> None:
    if entry is not None and entry["during"] != during:
        entry["during"] = during
        STATE.unsaved = True
        if during and entry["count"] <= _MAX_COLLECTIVES:  # Peers may fail, and end us, before the next tick.
            STATE.save()


def leaving(original: Function) -> Function:
    def leave(*args: Any, **kwargs: Any) -> Any:
        note_handling(sys.exc_info()[1], "leaving", threading.get_ident(), 0)
        return original(*args, **kwargs)

    return leave
