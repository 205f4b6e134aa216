"""Which ranks the others keep waiting for.

Ranks in lock-step take equally long over a step, so the one that waits least is the one that is waited for. A rank that
is late only because it waited, in whichever group, has that time counted as waiting too.

A rank's delay, in one sample window, is the share of it by which it waited less than a typical rank.
"""

import logging
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.analysis.stragglers.places import WindowPair, locate
from whyhang.analysis.stragglers.significance import LEAST_SURE_SHARE, LEAST_WINDOWS, is_significant
from whyhang.knowledge.pace import waiting_in
from whyhang.model import Pace, SampleWindow, Straggler
from whyhang.model.conclusion import Comparison
from whyhang.model.pace import COMPARED_WINDOWS

logger = logging.getLogger(__name__)

LEAST_ITERATIONS = 20
"""The fewest iterations of the training loop that the sample windows must hold together."""
_LEAST_SHARE = 0.15
"""The least share of the job's time that a rank must cost to be reported."""
_MAX_STEP_RATE_RATIO = 1.5
"""How much faster than another a rank may step, and still count as in lock-step with it."""
_ONSET_DIVISOR = 3
"""A delay begins with the first window that shows a third of its mean."""

_LASTING_CONTENTION_S = 300.0
"""Count CPU contention only after it has lasted this long. A busy machine keeps a rank from its core for seconds."""
_MAX_CONTENTION_SHARE = 0.8
"""The most of a window that is put down to contention, so that some of it is left to judge by."""

_LEAST_CLOCK_DEFICIT = 0.25
"""The share by which a GPU's clock must be below a typical one's to be reported."""
_BUSY_GPU_SHARE = 0.9
"""Clocks are compared only between GPUs that are this busy, since an idle GPU lowers its clock."""
_MAX_REPORTED = 8


def compare(paces: Sequence[Pace]) -> Comparison:
    """Return the stragglers among the ranks, or why there is no telling."""
    if not paces or paces[0].world_size < 2:
        return Comparison()
    sampled = []
    for pace in paces:
        if windows := _usable_windows(pace):
            sampled.append(replace(pace, windows=windows))
    results = [_compare_in_step(ranks) for ranks in _split_by_step_rate(sampled) if len(ranks) > 1]
    if not results:
        return _without_comparable_ranks(paces)

    stragglers = _merge_alike([straggler for result in results for straggler in result.stragglers])
    lacks = results[0].lacks if all(result.lacks for result in results) else ""
    if not lacks and not stragglers and len(paces) < paces[0].world_size:
        lacks = "peers"
    return Comparison(stragglers, lacks, is_open=any(result.is_open for result in results))


def _without_comparable_ranks(paces: Sequence[Pace]) -> Comparison:
    if any(pace.failure for pace in paces):
        return Comparison(lacks="stacks")
    if any(pace.on_device and pace.windows and not _usable_windows(pace) for pace in paces):
        return Comparison(lacks="readings")
    if len(paces) == 1:
        return Comparison(lacks="peers")
    return Comparison(lacks="samples")


def _usable_windows(pace: Pace) -> tuple[SampleWindow, ...]:
    usable = []
    for window in pace.windows[-COMPARED_WINDOWS:]:
        if window.samples and window.length_s > 0 and waiting_in(pace, window) is not None:
            usable.append(window)
    return tuple(usable)


def _steps_per_s(pace: Pace) -> float:
    return sum(window.steps or 0 for window in pace.windows) / sum(window.length_s for window in pace.windows)


def _split_by_step_rate(paces: Sequence[Pace]) -> list[list[Pace]]:
    """Return the sets of ranks that are in lock-step.

    An evaluator, a server or a second model's ranks make steps at another rate, and wait for other things.
    """

    def is_in_step(pace: Pace, slowest: Pace) -> bool:
        if pace.on_device != slowest.on_device:
            return False
        return _steps_per_s(pace) <= _MAX_STEP_RATE_RATIO * _steps_per_s(slowest)

    sets: list[list[Pace]] = []
    for pace in sorted(paces, key=lambda pace: (pace.on_device, _steps_per_s(pace))):
        if sets and is_in_step(pace, slowest=sets[-1][0]):
            sets[-1].append(pace)
        else:
            sets.append([pace])
    return sets


def _waiting(pace: Pace, window: SampleWindow) -> float:
    return waiting_in(pace, window) or 0


def _compare_in_step(paces: Sequence[Pace]) -> Comparison:
    """Compare each rank with a typical one: the one that half the ranks wait at least as much as."""
    mean_wait = {pace.rank: statistics.fmean(_waiting(pace, window) for window in pace.windows) for pace in paces}
    by_wait = sorted(paces, key=lambda pace: (-mean_wait[pace.rank], pace.rank))
    waiting_more = by_wait[: len(paces) // 2]
    waiting_less = by_wait[len(paces) // 2 :]
    typical = waiting_more[-1]

    iterations = [window.iterations for window in typical.windows if window.iterations]
    if sum(iterations) < LEAST_ITERATIONS or len(iterations) < LEAST_WINDOWS:
        return Comparison(lacks="samples", is_open=True)

    # Workers are sampled in only one rank that is on time, which can be any of them. So all such ranks are peers.
    also_on_time = [pace for pace in waiting_less if mean_wait[typical.rank] - mean_wait[pace.rank] < _LEAST_SHARE]
    peers = [*reversed(waiting_more), *also_on_time]

    results = [_compare_rank(pace, peers, len(paces)) for pace in waiting_less]
    stragglers = [straggler for result in results for straggler in result.stragglers]
    if not stragglers:
        stragglers = _throttled_gpus(paces)
    return Comparison(stragglers, is_open=any(result.is_open for result in results))


def _compare_rank(pace: Pace, peers: Sequence[Pace], rank_count: int) -> Comparison:
    """Return whether one rank is a straggler. `peers` begins with the typical rank."""
    typical = peers[0]
    pairs = _pair_windows(pace, typical)
    if not pairs or not _has_the_same_work(pairs):
        return Comparison()

    delays = [_waiting(typical, pair.typical) - _waiting(pace, pair.own) for pair in pairs]
    sampled_for_s = pairs[-1].own.at_s - pairs[0].own.at_s
    if sampled_for_s >= _LASTING_CONTENTION_S or pace.on_device:
        judged = delays
    else:
        judged = [_without_contention(delay, pair) for delay, pair in zip(delays, pairs, strict=True)]

    if not is_significant(judged, rank_count, _LEAST_SHARE):
        is_recently_late = statistics.fmean(judged[-LEAST_WINDOWS:]) >= _LEAST_SHARE
        was_just_very_late = judged[-1] >= 2 * _LEAST_SHARE
        return Comparison(is_open=is_recently_late or was_just_very_late)

    straggler = locate(pace, peers=peers, pairs=pairs, share=_share_since_onset(delays, pairs))
    logger.debug("Rank %d waits significantly less than rank %d: %s", pace.rank, typical.rank, straggler)
    if straggler is None or straggler.share_of_time < _LEAST_SHARE:
        return Comparison()
    may_have_caught_up = judged[-1] < straggler.share_of_time / 2
    return Comparison([straggler], is_open=may_have_caught_up)


def _pair_windows(pace: Pace, typical: Pace) -> list[WindowPair]:
    """Pair each of a rank's windows with the typical rank's nearest, since two nodes do not sample at once."""

    def nearest_to(own: SampleWindow) -> SampleWindow:
        return min(typical.windows, key=lambda window: abs(window.at_s - own.at_s))

    own_by_typical_start = {nearest_to(own).at_s: own for own in pace.windows}
    pairs = []
    for window in typical.windows:
        # A window in which the typical rank made no iteration is part of a stall.
        if window.at_s in own_by_typical_start and window.iterations:
            pairs.append(WindowPair(own=own_by_typical_start[window.at_s], typical=window))
    return pairs


def _has_the_same_work(pairs: Sequence[WindowPair]) -> bool:
    """Whether both ranks do the same job. Without step counts, one that only serves shows by its lack of backward."""
    if pairs[0].typical.steps:
        return True
    own_backward = statistics.fmean(pair.own.inside.get("backward", 0) for pair in pairs)
    typical_backward = statistics.fmean(pair.typical.inside.get("backward", 0) for pair in pairs)
    return typical_backward > 0 or own_backward < LEAST_SURE_SHARE


def _without_contention(delay: float, pair: WindowPair) -> float:
    """Return what a delay would have been, had the rank got a core as readily as the typical one."""
    contention = min(max(pair.own.awaits_core - pair.typical.awaits_core, 0), _MAX_CONTENTION_SHARE)
    return (delay - contention) / (1 - contention)


def _share_since_onset(delays: Sequence[float], pairs: Sequence[WindowPair]) -> float:
    """Return the share of the wall time that a delay has cost since it began."""
    threshold = statistics.fmean(delays) / _ONSET_DIVISOR
    onset = next((index for index, delay in enumerate(delays) if delay >= threshold), 0)
    lengths_s = [pair.own.length_s for pair in pairs[onset:]]
    lost_s = sum(delay * length_s for delay, length_s in zip(delays[onset:], lengths_s, strict=True))
    return round(lost_s / sum(lengths_s), 2)


def _throttled_gpus(paces: Sequence[Pace]) -> list[Straggler]:
    """Return the ranks whose GPU runs at a low clock.

    Every host waits alike for a slow GPU, and every GPU reads busy. Only its clock gives it away.
    """

    def is_busy(window: SampleWindow) -> bool:
        return bool(window.gpu_clock_mhz) and (window.gpu_busy or 0) >= _BUSY_GPU_SHARE

    def clock_mhz(pace: Pace) -> float:
        return statistics.median(window.gpu_clock_mhz or 0 for window in pace.windows)

    busy = [pace for pace in paces if all(map(is_busy, pace.windows))]
    if len(busy) < 2:
        return []
    fastest_first = sorted(busy, key=lambda pace: (-clock_mhz(pace), pace.rank))
    half = len(busy) // 2
    typical = fastest_first[half - 1]

    throttled = []
    for pace in fastest_first[half:]:
        if pace.gpu != typical.gpu:
            continue
        pairs = _pair_windows(pace, typical)
        deficits = [1 - (pair.own.gpu_clock_mhz or 0) / (pair.typical.gpu_clock_mhz or 1) for pair in pairs]
        if is_significant(deficits, len(paces), _LEAST_CLOCK_DEFICIT):
            throttled.append(Straggler((pace.rank,), _share_since_onset(deficits, pairs), reason="device"))
    return throttled


def _merge_alike(stragglers: Sequence[Straggler]) -> list[Straggler]:
    """Return one entry for all the ranks that lose their time in one place, the costliest first."""
    alike: dict[Straggler, list[Straggler]] = {}
    for straggler in sorted(stragglers, key=lambda straggler: (-straggler.share_of_time, straggler.ranks)):
        place_and_reason = replace(straggler, ranks=(), share_of_time=0)
        alike.setdefault(place_and_reason, []).append(straggler)

    merged = []
    for members in alike.values():
        ranks = tuple(sorted(member.ranks[0] for member in members))
        merged.append(replace(members[0], ranks=ranks))
    return merged[:_MAX_REPORTED]
