"""The keys that a thread waits for in one of torch's stores."""

import threading
from typing import Any

from .patching import Function, harmless, replace
from .state import STATE

_MAX_KEYS = 4
_MAX_LENGTH = 100


def _waiting(original: Function) -> Function:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else None
        thread = threading.get_ident()
        keys = given[:_MAX_KEYS] if type(given) is list else [given]
        STATE.keys[thread] = [key[:_MAX_LENGTH] for key in keys if type(key) is str]
        try:
            return original(self, *args, **kwargs)
        finally:
            STATE.keys.pop(thread, None)

    return wait


@harmless
def watch_stores(torch: Any) -> None:
    """Hook the subclasses of `Store`. On the class itself, pybind11 would take our function for an override."""
    for name in ("TCPStore", "FileStore", "PrefixStore"):
        for method in ("get", "wait", "multi_get"):
            replace(getattr(getattr(torch, "distributed", None), name, None), method, _waiting)
