"""The calls that an event loop is due to make: asyncio's in CPython 3.7 to 3.14, and uvloop 0.24's."""

import collections
import gc
from typing import Any, List, NamedTuple, Optional, Tuple


class Due(NamedTuple):
    callback: Any
    arguments: Tuple[Any, ...]
    when: Optional[float]
    """The time at which a timer is due, by the loop's clock."""


def due_calls(loop: Any) -> List[Due]:
    if hasattr(loop, "_scheduled"):
        handles = [one for one in (*loop._scheduled, *loop._ready.copy()) if not one._cancelled]
        return [Due(one._callback, one._args or (), getattr(one, "_when", None)) for one in handles]
    # uvloop's fields are Cython's, which only the garbage collector is shown.
    queues = [field for field in gc.get_referents(loop) if type(field) in (set, collections.deque)]
    handles = [one for queue in queues for one in queue.copy() if type(one).__name__ in ("Handle", "TimerHandle")]
    return [_of_uvloop(one) for one in handles if not one.cancelled()]


def _of_uvloop(handle: Any) -> Due:
    fields = [field for field in gc.get_referents(handle) if field is not type(handle)]
    callback = next(filter(callable, fields), None)
    arguments = next((field for field in fields if type(field) is tuple), ())
    return Due(callback, arguments, handle.when() if hasattr(handle, "when") else None)
