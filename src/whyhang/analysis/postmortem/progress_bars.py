"""What a progress bar beside a time-out shows: work that the ranks may have been waiting for."""

import re
from typing import NamedTuple

from whyhang.analysis.event_log import Log
from whyhang.knowledge.events.job import BAR, PROGRESS
from whyhang.model import Event, Fact

_BAR_TOLERANCE = 0.2
"""A progress bar ran for as long as a wait lasted if their times differ by less than this share."""
_MIN_COUNTS_AFTER = 2
"""A bar that is closed prints its last count once more, so one count after a time-out shows no advance."""


class LongWork(NamedTuple):
    """The last state of a bar whose work may have outlasted the time-out."""

    bar: Event
    is_seen_at_work: bool
    """Whether it advanced during the wait. Otherwise it may have stood still since the wait began."""


def long_work_beside(log: Log, time_outs: list[Event]) -> LongWork | None:
    """Return the bar, other than training's, that advanced while the ranks waited or that the time-out broke off."""
    if not time_outs:
        return None
    bars = log.not_before(log.of(BAR), log.not_after(log.of(PROGRESS), time_outs))
    before = [bar for bar in log.not_after(bars, time_outs) if bar.rank not in log.waiting]
    if not before:
        return None
    last = before[-1]
    if last.number("done") == last.number("total"):
        return None

    later = [bar for bar in log.not_before(bars, [last]) if _continues(bar, last)]
    if len({bar.number("done") for bar in later}) >= _MIN_COUNTS_AFTER:
        return LongWork(later[-1], is_seen_at_work=True)
    # A bar without a name may be training's own, as that of Transformers is.
    if "name" not in last.values:
        return None
    return LongWork(last, is_seen_at_work=_ran_as_long_as_the_wait(last, time_outs[0]))


def bars_as_long_as_the_wait(log: Log, time_outs: list[Event]) -> list[Event]:
    """Return the bars that have run for as long as the ranks waited, the latest first."""
    if not time_outs:
        return []
    return [bar for bar in reversed(log.of(BAR)) if _ran_as_long_as_the_wait(bar, time_outs[0])]


def fact_of(work: LongWork, time_out: Event) -> Fact:
    """Return the fact that says as much of the work as its bar shows."""
    if work.is_seen_at_work:
        return Fact("bar_advanced", events=[work.bar])
    if _outlasts(work.bar, time_out):
        return Fact("bar_outlasts", events=[work.bar])
    return Fact("bar_broken_off", events=[work.bar])


def _outlasts(bar: Event, time_out: Event) -> bool:
    """Whether a bar expects its work to take longer than the time-out allows."""
    return 0 < _limit_s(time_out) < _seconds(bar, "elapsed") + _seconds(bar, "left")


def _continues(bar: Event, earlier: Event) -> bool:
    is_the_same = bar.number("total") == earlier.number("total")
    return is_the_same and (bar.number("done") or 0) > (earlier.number("done") or 0)


def _ran_as_long_as_the_wait(bar: Event, time_out: Event) -> bool:
    limit_s = _limit_s(time_out)
    return abs(_seconds(bar, "elapsed") - limit_s) < _BAR_TOLERANCE * limit_s


def _limit_s(time_out: Event) -> float:
    return (time_out.number("timeout_ms") or 0) / 1000


def _seconds(bar: Event, field: str) -> int:
    """Return a time that a bar shows as `MM:SS` or `HH:MM:SS`."""
    seconds = 0
    for part in re.findall(r"\d{1,3}", bar.values.get(field, ""))[-3:]:
        seconds = seconds * 60 + int(part)
    return seconds
