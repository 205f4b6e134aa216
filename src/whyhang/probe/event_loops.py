"""Noticing that an event loop lasts, without touching it: even a timer would wake one that has missed its wake-up."""

import _thread
import os
import sys
import time
import weakref
from typing import Any, Dict, Optional

from .errors import watch_troubled_tasks
from .patching import harmless
from .reporter import start_answering, start_thread
from .state import STATE
from .tasks import LOOPS, Running, watch_lost_tasks

_LASTING_S = 1.0
"""A process whose event loops have run for this long in all is worth a thread of ours."""


class _Countdown:
    """Has the probe start answering, unless the loop ends first. Then its thread ends too, so that a fork sees none."""

    spent_s = 0.0
    """The time spent by all the loops that have ended."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._began_at = time.monotonic()
        self._loop_runs = _thread.allocate_lock()
        self._thread_runs = _thread.allocate_lock()
        self._loop_runs.acquire()
        self._thread_runs.acquire()
        start_thread(self._wait)

    def _wait(self) -> None:
        try:
            if not self._loop_runs.acquire(timeout=_LASTING_S):
                start_answering()
        finally:
            self._thread_runs.release()

    def cancel(self) -> None:
        if self._pid == os.getpid():  # A forked child has no such thread.
            self._loop_runs.release()
            self._thread_runs.acquire(timeout=_LASTING_S)
            _Countdown.spent_s += time.monotonic() - self._began_at


_countdowns: Dict[int, _Countdown] = {}
"""Each loop's countdown, by the thread that runs it."""


@harmless
def note_loop(loop: Optional[Any]) -> None:
    """Note that this thread starts to run `loop`, or with None that it has stopped."""
    thread = _thread.get_ident()
    countdown = _countdowns.pop(thread, None)
    if countdown is not None:
        countdown.cancel()
    if loop is None:
        return
    LOOPS[thread] = Running(weakref.ref(loop), sys._getframe())
    if STATE.answering:
        return
    try:
        if _Countdown.spent_s >= _LASTING_S:
            start_answering()
        else:
            _countdowns[thread] = _Countdown()
    except RuntimeError:  # No thread can start, as in an exit handler on Python 3.12.
        pass


watch_lost_tasks()
watch_troubled_tasks()
