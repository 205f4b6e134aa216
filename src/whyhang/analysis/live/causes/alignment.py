"""Lines up the members' histories of one group, to find the call at which they first differ."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from whyhang.analysis.live.states import signature
from whyhang.knowledge.stacks import own_code, own_stack
from whyhang.model import Call, Job
from whyhang.model.history import unpack_calls

_LOOKAHEAD = 8
"""How many calls two histories must agree on to count as being in step."""
_MAX_SHIFT = 64
"""The most calls that one rank is taken to have added or skipped. It bounds the search at each difference."""
_MAX_VARIANTS = 16
"""How many distinct histories are compared, the commonest first. It bounds the time in a job of many ranks."""
_BYTES_PER_CALL = 2
"""The size of one entry of `GroupLog.recent`."""

_Forks = set[tuple[str, int]]
"""The file and line of each `if` statement that has collectives in both arms."""


@dataclasses.dataclass(eq=False)
class Side:
    """The ranks that made the same call where the histories first differ."""

    ranks: list[int]
    call: Call
    before: Sequence[Call] = ()
    """The calls that one of these ranks had made until then, oldest first."""
    after: Sequence[Call] = ()
    """The calls that it has made since."""
    surplus: int = 0
    """How many more calls than the other side it made there, as shown by its lagging that far behind afterwards."""


@dataclasses.dataclass
class Divergence:
    """The call at which the members of a group first differ."""

    sides: list[Side]
    """The sides, the largest first."""
    seq: int | None = None
    """The call's number in its group."""
    wrapped: bool = False
    """Whether the histories begin too late to show the members in step."""


@dataclasses.dataclass(eq=False)
class _Variant:
    """One distinct history, and the ranks that have it."""

    ranks: list[int]
    calls: list[Call]
    tokens: list[Hashable] = dataclasses.field(default_factory=list)


class _Shift(NamedTuple):
    """The point at which two histories fall out of step."""

    start: int
    """The index of the first call that differs."""
    surplus: int
    """How many extra calls the first history has there. It is negative if the second one has them."""


def site(call: Call) -> Hashable:
    """Return a value that is equal for one operation called from one stack, whatever its size."""
    return call.op, own_stack(call.stack)


def first_divergence(job: Job, group: str, blocked_at: int) -> Divergence | None:
    """Return the earliest call after which the members stay out of step, or else the one that they are blocked in."""
    variants = _variants(job, group, blocked_at)
    if len(variants) < 2:
        return None
    length = min(len(variant.calls) for variant in variants)
    for variant in variants:
        variant.calls = variant.calls[len(variant.calls) - length :]
    _tokenise(job, variants)

    shift, shifted = _earliest_shift(variants)
    sides = _sides_at(shift, variants, shifted)
    if len(sides) < 2:
        return None
    forgotten_calls = blocked_at - length
    wrapped = shift.surplus != 0 and shift.start < _LOOKAHEAD and forgotten_calls > _LOOKAHEAD
    return Divergence(sides, seq=forgotten_calls + shift.start + 1, wrapped=wrapped)


def _earliest_shift(variants: list[_Variant]) -> tuple[_Shift, _Variant]:
    """Return the first shift of any variant against the commonest, and that variant. With none, it is the last call."""
    commonest = variants[0]
    shifts = {}
    for other in variants[1:_MAX_VARIANTS]:
        if shift := _first_shift(commonest.tokens, other.tokens):
            shifts[other] = shift
    if not shifts:
        return _Shift(start=len(commonest.calls) - 1, surplus=0), variants[1]
    shifted = min(shifts, key=lambda variant: shifts[variant].start)
    return shifts[shifted], shifted


def _sides_at(shift: _Shift, variants: list[_Variant], shifted: _Variant) -> list[Side]:
    """Group the ranks by the call that they made where the shift starts, the largest side first."""
    sides: dict[Hashable, Side] = {}
    for variant in variants:
        call = variant.calls[shift.start]
        key = variant.tokens[shift.start] if shift.surplus else signature(call)
        if key not in sides:
            sides[key] = Side([], call, before=variant.calls[: shift.start], after=variant.calls[shift.start + 1 :])
        side = sides[key]
        side.ranks += variant.ranks
        if variant is variants[0]:
            side.surplus = max(shift.surplus, 0)
        elif variant is shifted:
            side.surplus = max(-shift.surplus, 0)
    return sorted(sides.values(), key=lambda side: -len(side.ranks))


def _variants(job: Job, group: str, last: int) -> list[_Variant]:
    """Return the distinct histories up to number `last`, the commonest first."""
    variants: dict[Hashable, _Variant] = {}
    hashes: dict[int, int] = {}  # Thousands of ranks may share one table of calls, which is slow to hash.
    for rank in job.members(group):
        history = job.ranks[rank].history if rank in job.ranks else None
        if history is None:
            continue
        log = history.group(group)
        if log is None or log.issued is None or log.issued < last:
            continue
        end = len(log.recent) - _BYTES_PER_CALL * (log.issued - last)
        if end <= 0:
            continue
        recent = log.recent[:end]
        if id(history.calls) not in hashes:
            hashes[id(history.calls)] = hash(history.calls)
        key = (hashes[id(history.calls)], recent)
        if key in variants:
            variants[key].ranks.append(rank)
        else:
            variants[key] = _Variant([rank], [history.calls[index] for index in unpack_calls(recent)])
    return sorted(variants.values(), key=lambda variant: -len(variant.ranks))


def _tokenise(job: Job, variants: list[_Variant]) -> None:
    """Give each variant a token for each call, equal for calls that are in step.

    A site that every variant uses is its own token. Other sites are legal where the ranks play different roles, so
    their calls are compared by signature.
    """
    calls = {id(call): call for variant in variants for call in variant.calls}
    forks = _forks(job, calls.values())
    site_numbers: dict[Hashable, int] = {}
    number_of: dict[int, int] = {}
    for key, call in calls.items():
        number_of[key] = site_numbers.setdefault(_merged_site(job, call, forks), len(site_numbers))

    users: collections.Counter[int] = collections.Counter()
    for variant in variants:
        users.update({number_of[id(call)] for call in variant.calls})

    tokens: dict[int, Hashable] = {}
    for key, call in calls.items():
        is_shared = users[number_of[key]] == len(variants)
        tokens[key] = number_of[key] if is_shared and call.stack else signature(call)
    for variant in variants:
        variant.tokens = [tokens[id(call)] for call in variant.calls]


def _forks(job: Job, calls: Iterable[Call]) -> _Forks:
    """Return the `if` statements that have some of `calls` in each arm."""
    in_if: _Forks = set()
    in_else: _Forks = set()
    for frame in {frame for call in calls for frame in own_code(call.stack)}:
        for block in job.source(frame).blocks:
            if block.kind == "if":
                in_if.add((frame.file, block.line))
            elif block.kind == "else":
                in_else.add((frame.file, block.line))
    return in_if & in_else


def _merged_site(job: Job, call: Call, forks: _Forks) -> Hashable:
    """Return a call's site. The two arms of one `if` count as one site, if what they call can pair."""
    if not forks:
        return site(call)
    frames = own_code(call.stack)
    for depth, frame in enumerate(frames):
        for block in job.source(frame).blocks:
            if (frame.file, block.line) in forks:
                return signature(call), frame.file, block.line, frames[depth + 1 :]
    return site(call)


def _first_shift(one: list[Hashable], other: list[Hashable]) -> _Shift | None:
    """Return where one of two equally long lists of tokens first gets ahead of the other."""
    if one == other:
        return None
    for start in range(len(one) - 1):
        if one[start] != other[start] and (shift := _shift_at(one, other, start)):
            return shift
    return None


def _shift_at(one: list[Hashable], other: list[Hashable], start: int) -> _Shift | None:
    """Return the shift that best explains why the lists differ at `start`, if any does."""
    length = len(one)
    # Lists that agree again at once may differ by one swapped call, so then a shift has to fit to the very end.
    following = slice(start + 1, start + 1 + _LOOKAHEAD)
    reach = length if one[following] == other[following] else _LOOKAHEAD

    fitting = []
    for size in range(1, min(_MAX_SHIFT, length - start - 1) + 1):
        for shift in (_Shift(start, size), _Shift(start, -size)):
            if _fits(one, other, shift=shift, reach=reach):
                fitting.append(shift)
    if not fitting:
        return None

    # In a loop of two calls, skipping one looks like adding the other until the end.
    smallest = fitting[0]
    for shift in fitting:
        is_near = abs(shift.surplus) <= abs(smallest.surplus) + _LOOKAHEAD
        calls_after = length - start - abs(shift.surplus)
        if is_near and calls_after > 1 and _fits(one, other, shift=shift, reach=length):
            return shift
    return smallest


def _fits(one: list[Hashable], other: list[Hashable], shift: _Shift, reach: int) -> bool:
    """Whether the lists agree for `reach` calls, or to the end, once the extra calls are left out."""
    longer = one if shift.surplus > 0 else other
    shorter = other if shift.surplus > 0 else one
    resumed = shift.start + abs(shift.surplus)
    if longer[resumed] != shorter[shift.start]:
        return False
    rest = longer[resumed : resumed + reach]
    return rest == shorter[shift.start : shift.start + len(rest)]
