"""Errors that the job has often got over. The last of them is no cause either, though no progress follows it."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from whyhang.knowledge.events.errors import ERROR
from whyhang.knowledge.events.job import BAR, PROGRESS
from whyhang.readers.logs.parser import LogMatch

_MIN_RECOVERIES = 20
"""A job that got over an error only a few times may have been lucky, as where all its ranks had it at once."""
_STEPS_OF_A_RECOVERY = 3
"""A rank may print a line or two before it notices that another is gone."""
_PROGRESS_FIELDS = ("step", "loss", "done", "epoch")
_DIGITS = re.compile(r"\d+")


class RoutineError(NamedTuple):
    match: LogMatch
    recoveries: int
    """How often the job went on after this error, or one like it."""


def routine_errors(file: list[LogMatch]) -> list[RoutineError]:
    """Return the caught errors of a file that are like many after which the job went on."""
    caught = [match for match in file if match.kind is ERROR and match.may_be_caught]
    recovered_before = _start_of_the_last_steps(file) if caught else None
    if recovered_before is None:
        return []
    recoveries: Counter[Hashable] = Counter()
    for match in caught:
        for likeness in _likenesses(match):
            recoveries[likeness] += _times_before(match, recovered_before)
    found = [RoutineError(match, max(recoveries[one] for one in _likenesses(match))) for match in caught]
    return [error for error in found if error.recoveries >= _MIN_RECOVERIES]


def _start_of_the_last_steps(file: list[LogMatch]) -> int | None:
    """Return the latest order that some steps follow. After a fatal line, steps may be a buffer flushed late."""
    steps: dict[str, dict[str, int]] = {name: {} for name in _PROGRESS_FIELDS}
    for match in file:
        if match.kind.fatal and any(steps.values()):
            break
        if match.kind in (PROGRESS, BAR):
            for name in match.values.keys() & steps.keys():
                steps[name][match.values[name]] = match.order
    long_enough = [sorted(orders.values()) for orders in steps.values() if len(orders) >= _STEPS_OF_A_RECOVERY]
    return max((orders[-_STEPS_OF_A_RECOVERY] for orders in long_enough), default=None)


def _likenesses(error: LogMatch) -> list[Hashable]:
    """Return what errors that are alike share: a type and either a stack, or a message but for its numbers."""
    error_type = error.values["type"]
    by_message = (error_type, _DIGITS.sub("", error.values["message"]))
    return [by_message, (error_type, error.stack)] if error.stack else [by_message]


def _times_before(error: LogMatch, order: int) -> int:
    """Return how many of the repetitions that a match stands for are known to precede an order."""
    known = [*(error.earlier_orders or ()), error.order]
    later = sum(one > order for one in known)
    if later == len(known):
        return 0
    return (error.number("times") or 1) - later
