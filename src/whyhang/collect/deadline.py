"""Running something that may block for ever, such as a read from a dead mount."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Task(Generic[T]):
    """Starts at once, on a daemon thread, so that it cannot keep us from exiting."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._outcome: list[T] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._outcome.append(function())
        except Exception as error:
            self._error = error

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self, deadline_s: float) -> T:
        """Raises what the function raised, or TimeoutError, which is an OSError."""
        self._thread.join(deadline_s)
        if self._error:
            raise self._error
        if not self._outcome:
            raise TimeoutError(0, f"no answer in {deadline_s:.3g} s")
        return self._outcome[0]


def within(deadline_s: float, function: Callable[[], T]) -> T:
    return Task(function).result(deadline_s)


def wait_until(condition: Callable[[], bool], deadline_s: float) -> bool:
    end = time.monotonic() + deadline_s
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.02)
    return True
