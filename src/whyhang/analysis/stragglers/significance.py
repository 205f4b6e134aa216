"""Whether a rank's lateness is more than noise."""

import itertools
import math
import statistics
from collections.abc import Sequence

LEAST_WINDOWS = 4
"""The fewest sample windows from which anything is concluded."""
LEAST_SURE_SHARE = 0.05
"""The share of time that must be left of a delay once all that chance could explain is taken off."""
_LEAST_NOISE = 0.04
"""The least noise that is assumed in one window's share. A few windows may agree better by luck."""

# A delay still goes on if the latest third of the windows, and at least two, show half of its mean.
_RECENT_PART = 3
_LEAST_RECENT_WINDOWS = 2


def is_significant(delays: Sequence[float], rank_count: int, least_mean: float) -> bool:
    """Whether a delay is large, still goes on, and would come by chance less than once in a thousand times.

    `delays` has one share of time for each sample window, and the rank was picked from `rank_count`.
    """
    count = len(delays)
    if count < LEAST_WINDOWS:
        return False
    mean = statistics.fmean(delays)
    if mean < least_mean:
        return False
    recent_count = max(count // _RECENT_PART, _LEAST_RECENT_WINDOWS)
    if statistics.fmean(delays[-recent_count:]) < max(least_mean, mean / 2):
        return False
    margin = _critical_value(count, rank_count) * _noise(delays) / math.sqrt(count)
    return mean - margin >= LEAST_SURE_SHARE


def _noise(delays: Sequence[float]) -> float:
    """Return the standard deviation of one window's delay."""
    # Differences between neighbours measure the noise of a delay that grows, without its growth.
    squared_steps = [(earlier - later) ** 2 for earlier, later in itertools.pairwise(delays)]
    between_neighbours = math.sqrt(statistics.fmean(squared_steps) / 2)
    return max(min(statistics.stdev(delays), between_neighbours), _LEAST_NOISE)


def _critical_value(window_count: int, rank_count: int) -> float:
    """Return Student's t, roughly. It lies further out where there are more ranks to pick the latest from."""
    for_the_choice_of_rank = math.sqrt(2 * math.log(rank_count))
    for_few_windows = 20 / math.pow(window_count - 1, 1.1)
    return 2 + for_the_choice_of_rank + for_few_windows
