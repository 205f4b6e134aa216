"""Two shares of time that no stack shows: collecting garbage, and having collectives queued on a device."""

import collections
import functools
import gc
import itertools
import os
import time
from typing import Any, Deque, Tuple

from . import flight
from .patching import harmless
from .state import FOLDER, Json

_GAP_S = 0.02
_sums: "Tuple[Deque[Tuple[int, int]], ...]" = (collections.deque([(0, 0)], 1), collections.deque([(0, 0)], 1))
"""How many collections have started, and have stopped, each with the sum of those times."""
_known = {"collecting_ms": 0, "recorder_checks": 0, "recorder_checks_queued": 0}


@harmless
def time_collections() -> None:
    """The callback runs no Python: an error that a signal handler raised inside it would be lost to the job."""

    def adding_to(latest: "Deque[Tuple[int, int]]") -> property:
        sums = enumerate(itertools.accumulate(iter(time.monotonic_ns, None)), 1)
        return property(functools.partial(next, map(latest.append, sums)))

    if hasattr(time, "monotonic_ns") and not any(hasattr(known, "_whyhang") for known in gc.callbacks):  # From 3.7.
        phases = type("Phases", (), {"start": adding_to(_sums[0]), "stop": adding_to(_sums[1])})
        callback: Any = functools.partial(getattr, phases())
        callback._whyhang = True
        gc.callbacks.append(callback)


def timings() -> Json:
    started, began = _sums[0][0]
    stopped, ended = _sums[1][0]
    if started == stopped:
        _known["collecting_ms"] = (ended - began) // 1000000
    return _known


def is_asked() -> bool:
    return os.path.exists(os.path.join(FOLDER, "sampling"))


def check_the_queue() -> None:
    """Note whether collectives are unfinished, from the recorder's counters, which ask CUDA nothing."""
    queued = flight.has_unfinished()
    if queued is not None:
        _known["recorder_checks"] += 1
        _known["recorder_checks_queued"] += queued


def gap_s() -> float:
    """Uneven, so that it does not keep time with the steps. `random` would take a number from the job."""
    return _GAP_S * (1 + os.urandom(1)[0] / 128)
