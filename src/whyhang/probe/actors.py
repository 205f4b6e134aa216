"""Ray's driver and workers, as of Ray 2.61. Nothing here calls into Ray's core, which aborts once it is shut down."""

import sys
from typing import Any

from .errors import record_errors
from .patching import Function, harmless, replace
from .reporter import start_answering


@harmless
def _note_failure(error: Any) -> None:
    """A caller that unpickles the error makes one too, but without a traceback."""
    cause = getattr(error, "cause", None)
    if getattr(cause, "__traceback__", None) is not None:
        record_errors(cause, "parked")


@harmless
def _watch_ray() -> None:
    def connecting(original: Function) -> Function:
        def connect(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            start_answering()
            return result

        return connect

    def wrapping(original: Function) -> Function:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _note_failure(self)

        return init

    replace(sys.modules["ray.exceptions"].RayTaskError, "__init__", wrapping)
    replace(sys.modules["ray._private.worker"], "connect", connecting)


def install() -> None:
    if hasattr(sys.modules["ray"], "remote"):  # A project may have a module of that name.
        _watch_ray()
