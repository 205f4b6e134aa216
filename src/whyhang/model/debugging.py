"""What `--debug` shows of errors that whyhang gets over, and where it must show nothing."""

import contextlib
import logging
import threading
from collections.abc import Iterator

logger = logging.getLogger(__name__)
_CALLER = 3
"""The `stacklevel` of the `with` statement: above the generator, and above contextlib's `__exit__`."""
_this_thread = threading.local()


@contextlib.contextmanager
def suppressed(*kinds: type[BaseException]) -> Iterator[None]:
    """Ignore errors of these kinds, as `contextlib.suppress` does, and log each for `--debug`.

    Code that suppresses `Exception` expects none in particular, so it gets the traceback too.
    """
    try:
        yield
    except kinds as error:
        if not is_logging_muted():
            logger.debug("Suppressed %r", error, exc_info=Exception in kinds, stacklevel=_CALLER)


@contextlib.contextmanager
def logging_muted() -> Iterator[None]:
    """Keep this thread from logging. A signal handler needs that, since it may have interrupted `logging` itself."""
    was_muted = is_logging_muted()
    _this_thread.muted = True
    try:
        yield
    finally:
        _this_thread.muted = was_muted


def is_logging_muted() -> bool:
    """Whether this thread is inside `logging_muted`."""
    return getattr(_this_thread, "muted", False)
