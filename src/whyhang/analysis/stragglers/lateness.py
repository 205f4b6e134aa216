"""Which ranks the others keep waiting for.

Ranks in lock-step take equally long over a step, so the one that waits least is the one that is waited for. A rank that
is late only because it waited, in whichever group, has that time counted as waiting too.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from whyhang.analysis.stragglers.places import Pairs, locate
from whyhang.knowledge.pace import waiting_in
from whyhang.model import Pace, SampleWindow, Straggler
from whyhang.model.conclusion import Comparison
from whyhang.model.pace import COMPARED_WINDOWS

LEAST_WINDOWS, LEAST_ITERATIONS = 4, 20
_LEAST_SHARE, _LEAST_SURE_SHARE = 0.15, 0.05
_LEAST_NOISE = 0.04
"""Of one spell's share. A few spells may agree better by luck."""
_OUT_OF_STEP = 1.5
_CROWDED_FOR_S = 300.0
"""A busy machine keeps a rank from its core for seconds at a time. Only for this long is that the rank's lot."""
_LOW_CLOCK, _SPINS = 0.25, 0.9
_MAX_NAMED = 8


def compare(paces: Sequence[Pace]) -> Comparison:
    if not paces or paces[0].world_size < 2:
        return Comparison()
    sampled = [replace(pace, windows=windows) for pace in paces if (windows := _window(pace))]
    teams = [team for team in _in_step(sampled) if team[1:]]
    results = [_within(team) for team in teams]
    if not results:
        if any(pace.failure for pace in paces):
            return Comparison(lacks="stacks")
        if any(pace.on_device and pace.windows and not _window(pace) for pace in paces):
            return Comparison(lacks="readings")
        return Comparison(lacks="samples" if paces[1:] else "peers")
    found = _gathered([straggler for result in results for straggler in result.stragglers])
    lacks = results[0].lacks if all(result.lacks for result in results) else ""
    if not (lacks or found) and len(paces) < paces[0].world_size:
        lacks = "peers"
    return Comparison(found, lacks, any(result.is_open for result in results))


def _window(pace: Pace) -> tuple[SampleWindow, ...]:
    return tuple(
        s for s in pace.windows[-COMPARED_WINDOWS:] if s.samples and s.length_s > 0 and waiting_in(pace, s) is not None
    )


def _in_step(paces: Sequence[Pace]) -> Iterator[list[Pace]]:
    """An evaluator, a server or a team of its own makes steps at another rate, and waits for other things."""

    def rate(pace: Pace) -> float:
        return sum(window.steps or 0 for window in pace.windows) / sum(window.length_s for window in pace.windows)

    team: list[Pace] = []
    for pace in sorted(paces, key=lambda pace: (pace.on_device, rate(pace))):
        if team and (rate(pace) > _OUT_OF_STEP * rate(team[0]) or pace.on_device != team[0].on_device):
            yield team
            team = []
        team.append(pace)
    yield team


def _within(team: Sequence[Pace]) -> Comparison:
    """Each rank against a typical one: the one that half the ranks wait at least as much as."""
    waits = {p.rank: statistics.fmean(waiting_in(p, s) or 0 for s in p.windows) for p in team}
    ordered = sorted(team, key=lambda p: (-waits[p.rank], p.rank))
    usual, found, is_open = ordered[len(team) // 2 - 1], [], False
    # Workers are sampled in only one rank that is on time, which can be any of them.
    on_time = (p for p in ordered[len(team) // 2 :] if waits[usual.rank] - waits[p.rank] < _LEAST_SHARE)
    peers = [*ordered[: len(team) // 2][::-1], *on_time]
    iterations = [window.iterations for window in usual.windows if window.iterations]
    if sum(iterations) < LEAST_ITERATIONS or len(iterations) < LEAST_WINDOWS:
        return Comparison(lacks="samples", is_open=True)
    for pace in ordered[len(team) // 2 :]:
        pairs = _paired(pace, usual)
        if not pairs or not _do_the_same(pairs):
            continue
        leads = [(waiting_in(usual, theirs) or 0) - (waiting_in(pace, own) or 0) for own, theirs in pairs]
        is_long = pairs[-1][0].at_s - pairs[0][0].at_s >= _CROWDED_FOR_S or pace.on_device
        fair = leads if is_long else list(map(_with_a_core, leads, pairs))
        straggler = locate(pace, peers, pairs, _share(leads, pairs)) if _is_sure(fair, len(team)) else None
        if straggler and straggler.share_of_time >= _LEAST_SHARE:
            found.append(straggler)
            is_open |= fair[-1] < straggler.share_of_time / 2
        elif not _is_sure(fair, len(team)):
            is_open |= statistics.fmean(fair[-LEAST_WINDOWS:]) >= _LEAST_SHARE or fair[-1] >= 2 * _LEAST_SHARE
    return Comparison(found or list(_throttled(team)), "", is_open)


def _paired(pace: Pace, usual: Pace) -> Pairs:
    """On two nodes, spells are not taken at once. One in which the usual rank never went round is of a stall."""
    nearest = {min(usual.windows, key=lambda other: abs(other.at_s - own.at_s)).at_s: own for own in pace.windows}
    return [(nearest[theirs.at_s], theirs) for theirs in usual.windows if theirs.at_s in nearest and theirs.iterations]


def _do_the_same(pairs: Pairs) -> bool:
    """Without counters, a rank that only serves the others shows by making no backward pass."""
    own, theirs = (statistics.fmean(pair[side].inside.get("backward", 0) for pair in pairs) for side in (0, 1))
    return bool(pairs[0][1].steps) or theirs > 0 or own < _LEAST_SURE_SHARE


def _with_a_core(lead: float, pair: tuple[SampleWindow, SampleWindow]) -> float:
    """What it would have been, had the rank got a core as readily as its peer."""
    delay = min(max(pair[0].awaits_core - pair[1].awaits_core, 0), 0.8)
    return (lead - delay) / (1 - delay)


def _is_sure(leads: Sequence[float], ranks: int, least: float = _LEAST_SHARE) -> bool:
    """It is large, it is still so, and chance would give it less than once in a thousand times."""
    count = len(leads)
    if count < LEAST_WINDOWS or (mean := statistics.fmean(leads)) < least:
        return False
    if statistics.fmean(leads[-max(count // 3, 2) :]) < max(least, mean / 2):
        return False
    # Differences between neighbours measure the noise of a delay that grows, without its growth.
    jitter = math.sqrt(statistics.fmean((one - two) ** 2 for one, two in itertools.pairwise(leads)) / 2)
    noise = max(min(statistics.stdev(leads), jitter), _LEAST_NOISE)
    # Student's t, roughly, and further out where there are more ranks to pick the latest from.
    reach = 2 + math.sqrt(2 * math.log(ranks)) + 20 / math.pow(count - 1, 1.1)
    return mean - reach * noise / math.sqrt(count) >= _LEAST_SURE_SHARE


def _share(leads: Sequence[float], pairs: Pairs) -> float:
    """Of the wall time since it began."""
    began = next((place for place, lead in enumerate(leads) if lead >= statistics.fmean(leads) / 3), 0)
    lengths = [own.length_s for own, _ in pairs[began:]]
    return round(sum(lead * length for lead, length in zip(leads[began:], lengths, strict=True)) / sum(lengths), 2)


def _throttled(team: Sequence[Pace]) -> Iterator[Straggler]:
    """Every host waits alike for a slow GPU, and every GPU reads busy. Only its clock gives it away."""

    def clock(pace: Pace) -> float:
        return statistics.median(window.gpu_clock_mhz or 0 for window in pace.windows)

    busy = (p for p in team if all(window.gpu_clock_mhz and (window.gpu_busy or 0) >= _SPINS for window in p.windows))
    ordered = sorted(busy, key=lambda pace: (-clock(pace), pace.rank))
    for pace in ordered[len(ordered) // 2 :] if ordered[1:] else ():
        usual = ordered[len(ordered) // 2 - 1]
        pairs = _paired(pace, usual) if pace.gpu == usual.gpu else []
        leads = [1 - (own.gpu_clock_mhz or 0) / (theirs.gpu_clock_mhz or 1) for own, theirs in pairs]
        if _is_sure(leads, len(team), _LOW_CLOCK):
            yield Straggler((pace.rank,), _share(leads, pairs), reason="device")


def _gathered(stragglers: Sequence[Straggler]) -> list[Straggler]:
    """Ranks that lose their time in one place are one entry, and the dearest comes first."""
    alike: dict[Straggler, list[Straggler]] = {}
    for one in sorted(stragglers, key=lambda one: (-one.share_of_time, one.ranks)):
        alike.setdefault(replace(one, ranks=(), share_of_time=0), []).append(one)
    return [replace(ones[0], ranks=tuple(sorted(one.ranks[0] for one in ones))) for ones in alike.values()][:_MAX_NAMED]
