"""Running something that may block for ever, such as a read from a dead mount."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_S = 0.02


class Task(Generic[T]):
    """A call that starts at once, on a daemon thread, so that it cannot keep us from exiting."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._outcome: list[T] = []
        """The result, once there is one. A list, because None is a result too."""
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._outcome.append(function())
        except Exception as error:
            # Nobody may ever ask for the result.
            logger.debug("A background call raised %r", error, exc_info=not isinstance(error, OSError))
            self._error = error

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self, deadline_s: float) -> T:
        """Wait for the result. Raise what the function raised, or TimeoutError, which is an OSError."""
        self._thread.join(deadline_s)
        if self._error:
            raise self._error
        if not self._outcome:
            raise TimeoutError(0, f"no answer in {deadline_s:.3g} s")
        return self._outcome[0]


def within(deadline_s: float, function: Callable[[], T]) -> T:
    """Call a function, and raise TimeoutError if it has not returned in time."""
    return Task(function).result(deadline_s)


def wait_until(condition: Callable[[], bool], deadline_s: float) -> bool:
    """Poll a condition, and return whether it came true in time."""
    end = time.monotonic() + deadline_s
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(_POLL_S)
    return True


def seconds_until(end: float) -> float:
    """Return the time until `end` on the monotonic clock, or zero if it is past."""
    return max(end - time.monotonic(), 0)


def time_left(end: float) -> float:
    """Return the time until `end` on the monotonic clock, or raise TimeoutError if it is past."""
    left_s = seconds_until(end)
    if not left_s:
        raise TimeoutError
    return left_s
