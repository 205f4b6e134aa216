"""When to capture a job that has stalled, and how long to bear with it."""

import collections

from whyhang.model import Stall

LEAST_BEFORE_REPORTING_S = 120.0
LEAST_BEFORE_STOPPING_S = 600.0
"""The least default patience for a stop. A report can be retracted and a stop cannot, so it is the longer."""
_TIMES_THE_LONGEST_STALL = 5
"""The default patience, as a multiple of the longest stall that the job has come out of."""

_EARLIEST_CAPTURE_S = 2.0
_RECENT_STALLS = 8
"""How many of the latest times between two steps tell what is usual for the job."""
_NO_STALLS = (0.0, 0.0)
_TIMES_THE_USUAL_STALL = 1.5
"""When the first capture is taken, as a multiple of the second longest of those."""

# The pause between two captures grows with the time that the stall has been watched, by these shares, up to a limit.
_FIRST_PAUSE_S = 1.0
_EARLY_SHARE = 1 / 8
_LONGEST_EARLY_PAUSE_S = 3.0
_LATE_SHARE = 1 / 40
_SHARE_ONCE_REPORTED = 1 / 4
_LONGEST_PAUSE_S = 15.0
# Once a stall has been watched for a while, captures that are dear take only about a tenth of the time.
_COST_COUNTS_AFTER_S = 30.0
_PAUSE_PER_COST = 10
_LONGEST_PAUSE_FOR_COST_S = 30.0
_SHORTEST_PAUSE_S = 0.5
"""One tick of the supervisor."""


class Patience:
    """The user's limits on a stall, or defaults that grow with the stalls that the job has come out of."""

    def __init__(self, given_s: float | None, max_quiet_s: float | None) -> None:
        self._given_s = given_s
        self.max_quiet_s = max_quiet_s
        self._longest_s = 0.0
        self._recent_s: collections.deque[float] = collections.deque(_NO_STALLS, maxlen=_RECENT_STALLS)

    def change_to(self, given_s: float | None) -> None:
        """Go on with another patience, or with the default."""
        self._given_s = given_s

    def learn(self, quiet_s: float) -> None:
        """Take note of the length of a stall that has ended."""
        self._longest_s = max(self._longest_s, quiet_s)
        self._recent_s.append(quiet_s)

    def forget(self) -> None:
        """Go on as if the job had never stalled."""
        self._longest_s = 0.0
        self._recent_s = collections.deque(_NO_STALLS, maxlen=_RECENT_STALLS)

    @property
    def before_reporting_s(self) -> float:
        return self._given_s or max(LEAST_BEFORE_REPORTING_S, _TIMES_THE_LONGEST_STALL * self._longest_s)

    @property
    def before_stopping_s(self) -> float:
        return self._given_s or max(LEAST_BEFORE_STOPPING_S, _TIMES_THE_LONGEST_STALL * self._longest_s)

    @property
    def first_capture_s(self) -> float:
        """How long a stall lasts before it is captured. A job whose every step is long is not disturbed on each."""
        usual_s = sorted(self._recent_s)[-2]
        wanted_s = max(_EARLIEST_CAPTURE_S, _TIMES_THE_USUAL_STALL * usual_s)
        first_limit_s = min(self.before_reporting_s, self.max_quiet_s or self.before_reporting_s)
        return min(wanted_s, first_limit_s / 2)

    def next_capture_in_s(self, stall: Stall, *, idle_s: float | None, cost_s: float, reported: bool) -> float:
        """Return the pause before the next capture. It backs off, but ends when a limit is reached.

        `idle_s` is how long nothing has worked, and `cost_s` how long the last capture took.
        """
        pause_s = _back_off_s(stall.watched_for_s, cost_s, reported)
        until_each_limit_s = (
            (self.max_quiet_s or 0) - stall.quiet_for_s,
            stall.patience_s - stall.quiet_for_s,
            stall.patience_s - (idle_s or 0),
            self.before_stopping_s - (idle_s or 0),
        )
        for left_s in until_each_limit_s:
            if left_s > 0:
                pause_s = min(pause_s, left_s)
        return max(pause_s, _SHORTEST_PAUSE_S)


def _back_off_s(watched_s: float, cost_s: float, reported: bool) -> float:
    if watched_s < LEAST_BEFORE_REPORTING_S:
        pause_s = min(_FIRST_PAUSE_S + watched_s * _EARLY_SHARE, _LONGEST_EARLY_PAUSE_S)
    else:
        pause_s = min(watched_s * _LATE_SHARE, _LONGEST_PAUSE_S)
    if watched_s > _COST_COUNTS_AFTER_S:
        pause_s = max(pause_s, min(_PAUSE_PER_COST * cost_s, _LONGEST_PAUSE_FOR_COST_S))
    if reported:
        pause_s = max(pause_s, min(watched_s * _SHARE_ONCE_REPORTED, _LONGEST_PAUSE_S))
    return pause_s
