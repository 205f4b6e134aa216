"""Lining up the members' histories of one group, to find where they first part."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence

from whyhang.analysis.live.states import signature
from whyhang.knowledge.stacks import own_code, own_stack
from whyhang.model import Call, Job
from whyhang.model.history import unpack_calls

_LOOKAHEAD = 8
_MAX_SHIFT = 64
_MAX_VARIANTS = 16


@dataclasses.dataclass(eq=False)
class Side:
    """Ranks that made the same call where the histories part."""

    ranks: list[int]
    call: Call
    before: Sequence[Call] = ()
    """What one of them had called until then, oldest first."""
    surplus: int = 0
    """By how many calls this side is shown to be behind the other afterwards, having made that many more."""


@dataclasses.dataclass
class Divergence:
    sides: list[Side]
    """The largest first."""
    seq: int | None = None
    wrapped: bool = False
    """The histories do not reach back far enough to show them in step."""


@dataclasses.dataclass(eq=False)
class _Variant:
    ranks: list[int]
    calls: list[Call]
    tokens: list[Hashable] = dataclasses.field(default_factory=list)


def site(call: Call) -> Hashable:
    return call.op, own_stack(call.stack)


def first_divergence(job: Job, group: str, blocked_at: int) -> Divergence | None:
    """The earliest call after which the members stay out of step, or else the one that they are blocked in."""
    variants = _variants(job, group, blocked_at)
    if len(variants) < 2:
        return None
    length = min(len(variant.calls) for variant in variants)
    for variant in variants:
        variant.calls = variant.calls[len(variant.calls) - length :]
    _tokenise(job, variants)
    shifts = [(_first_shift(variants[0].tokens, other.tokens), other) for other in variants[1:_MAX_VARIANTS]]
    found = [(shift, other) for shift, other in shifts if shift]
    (place, surplus), other = min(found, key=lambda pair: pair[0][0], default=((length - 1, 0), variants[1]))
    sides: dict[Hashable, Side] = {}
    for variant in variants:
        call = variant.calls[place]
        key = variant.tokens[place] if surplus else signature(call)
        side = sides.setdefault(key, Side([], call, variant.calls[:place]))
        side.ranks += variant.ranks
        if variant in (variants[0], other):
            side.surplus = max(surplus if variant is variants[0] else -surplus, 0)
    seq = blocked_at - (length - 1 - place)
    ordered = sorted(sides.values(), key=lambda side: -len(side.ranks))
    wrapped = bool(surplus) and place < _LOOKAHEAD < blocked_at - length
    return Divergence(ordered, seq, wrapped) if ordered[1:] else None


def _variants(job: Job, group: str, last: int) -> list[_Variant]:
    """The distinct histories up to number `last`, the commonest first."""
    variants: dict[Hashable, _Variant] = {}
    hashes: dict[int, int] = {}
    for rank in job.members(group):
        history = job.ranks[rank].history if rank in job.ranks else None
        log = history.group(group) if history else None
        if history is None or log is None or log.issued is None or log.issued < last:
            continue
        recent = log.recent[: max(len(log.recent) - 2 * (log.issued - last), 0)]
        if id(history.calls) not in hashes:
            hashes[id(history.calls)] = hash(history.calls)
        key = hashes[id(history.calls)], recent
        if key in variants:
            variants[key].ranks.append(rank)
        elif recent:
            variants[key] = _Variant([rank], [history.calls[place] for place in unpack_calls(recent)])
    return sorted(variants.values(), key=lambda variant: -len(variant.ranks))


def _tokenise(job: Job, variants: list[_Variant]) -> None:
    """Calls get equal tokens if they are in step. Different sites are legal where the ranks play different roles."""
    sites = {id(call): call for variant in variants for call in variant.calls}
    numbers: dict[Hashable, int] = {}
    forks = _forks(job, sites.values())
    number = {key: numbers.setdefault(_merged_site(job, call, forks), len(numbers)) for key, call in sites.items()}
    users = collections.Counter(n for variant in variants for n in {number[id(call)] for call in variant.calls})
    tokens = {
        key: number[key] if users[number[key]] == len(variants) and call.stack else signature(call)
        for key, call in sites.items()
    }
    for variant in variants:
        variant.tokens = [tokens[id(call)] for call in variant.calls]


def _forks(job: Job, calls: Iterable[Call]) -> set[tuple[str, int]]:
    """The `if` statements that have collectives in both arms."""
    frames = {frame for call in calls for frame in own_code(call.stack)}
    arms = {(frame.file, block.line, block.kind) for frame in frames for block in job.source(frame).blocks}
    return {(file, line) for file, line, kind in arms if kind == "else" and (file, line, "if") in arms}


def _merged_site(job: Job, call: Call, forks: set[tuple[str, int]]) -> Hashable:
    """The two arms of one `if` count as one site, if what they call can pair."""
    frames = own_code(call.stack)
    for depth, frame in enumerate(frames if forks else ()):
        for block in job.source(frame).blocks:
            if (frame.file, block.line) in forks:
                return signature(call), frame.file, block.line, frames[depth + 1 :]
    return site(call)


def _first_shift(one: list[Hashable], other: list[Hashable]) -> tuple[int, int] | None:
    """Where one list gets ahead of the other, and by how many: positive if `one` has the extra items."""
    if one == other:
        return None
    for place in range(len(one) - 1):
        if one[place] == other[place]:
            continue
        # Lists that agree again at once may differ by one swapped call, so then a shift has to fit to the very end.
        ahead = slice(place + 1, place + 1 + _LOOKAHEAD)
        reach = len(one) if one[ahead] == other[ahead] else _LOOKAHEAD
        shifts = (
            failure_signal * size
            for size in range(1, min(_MAX_SHIFT, len(one) - place - 1) + 1)
            for failure_signal in (1, -1)
        )
        if fitting := [shift for shift in shifts if _fits(one, other, place, shift, reach)]:
            # In a loop of two calls, skipping one looks like adding the other until the end.
            rivals = [shift for shift in fitting if abs(shift) <= abs(fitting[0]) + _LOOKAHEAD]
            whole = (s for s in rivals if len(one) - place > abs(s) + 1 and _fits(one, other, place, s, len(one)))
            return place, next(whole, fitting[0])
    return None


def _fits(one: list[Hashable], other: list[Hashable], place: int, shift: int, reach: int) -> bool:
    longer, shorter, start = (one, other, place + shift) if shift > 0 else (other, one, place - shift)
    rest = longer[start : start + reach] if longer[start] == shorter[place] else None
    return rest is not None and rest == shorter[place : place + len(rest)]
