"""When to look at a quiet job, and how long to bear with it."""

import collections

from whyhang.model import Stall

LEAST_S = 120.0
LEAST_BEFORE_STOPPING_S = 600.0
_FIRST_LOOK_S = 2.0
_SOON_S = 1.0


class Patience:
    def __init__(self, given_s: float | None, max_quiet_s: float | None) -> None:
        self._given_s, self.max_quiet_s = given_s, max_quiet_s
        self._longest_s = 0.0
        self._recent: collections.deque[float] = collections.deque([0.0, 0.0], maxlen=8)

    def learn(self, quiet_s: float) -> None:
        """From a quiet spell that has ended."""
        self._longest_s = max(self._longest_s, quiet_s)
        self._recent.append(quiet_s)

    @property
    def before_reporting_s(self) -> float:
        return self._given_s or max(LEAST_S, 5 * self._longest_s)

    @property
    def before_stopping_s(self) -> float:
        return self._given_s or max(LEAST_BEFORE_STOPPING_S, 5 * self._longest_s)

    @property
    def first_look_s(self) -> float:
        """A job whose every step is long is not disturbed on every step."""
        limit = min(self.before_reporting_s, self.max_quiet_s or self.before_reporting_s) / 2
        return min(max(_FIRST_LOOK_S, 1.5 * sorted(self._recent)[-2]), limit)

    def next_look_in_s(self, stall: Stall, idle_s: float | None, cost_s: float, reported: bool) -> float:
        """Back off, more so where looking is dear, but be there when a limit is reached."""
        watched = stall.watched_for_s
        pause = min(_SOON_S + watched / 8, 3.0) if watched < LEAST_S else min(watched / 40, 15.0)
        if watched > 30:
            pause = max(pause, min(10 * cost_s, 30.0))
        if reported:
            pause = max(pause, min(watched / 4, 15.0))
        limits = [(self.max_quiet_s or 0) - stall.quiet_for_s, stall.patience_s - stall.quiet_for_s]
        limits += [patience - (idle_s or 0) for patience in (stall.patience_s, self.before_stopping_s)]
        return max(min([pause, *(left for left in limits if left > 0)]), 0.5)
