"""Finds where calls that used to pair with their like begin to pair with each other's.

Calls from different lines may pair by design: from both arms of a branch, or from a rank that shadows the others. So
two lines that pair, with nothing else amiss, count as alike from then on. A pairing is wrong only if all of this holds:

1. Both ranks go on with the same calls, and one of them is ahead. That shows at once if the calls had come round in a
   pattern, or if the source shows that one follows the other, and otherwise after a while. A rank that has shadowed
   the others is not behind them: all go on from its last such call together.
2. The calls that then pair are not alternatives, but are both part of one iteration.
3. Nothing says that the backend pairs them otherwise: their sizes fit, and torch gives them the same numbers.
"""

import dataclasses
import logging
import operator
from collections.abc import Hashable, Iterator, Sequence

from whyhang.analysis.live.causes.roles import window_without_roles
from whyhang.analysis.live.states.pairing import bytes_of, can_pair
from whyhang.analysis.wrong_pairing import sequences
from whyhang.analysis.wrong_pairing.source import (
    are_alternatives,
    are_in_sequence,
    can_both_be_passed,
    has_source,
    is_a_retry,
    part_at_a_guard,
    share_a_test,
)
from whyhang.knowledge.stacks import operation_in, own_stack
from whyhang.model import Call, CallWindow, Job, MemberCalls
from whyhang.model.ranks import parse_ranks

logger = logging.getLogger(__name__)

_ROUNDS_TO_SHOW = 3
_ADDED_CALLS = 16
"""A shift in a pattern must show within so many of its rounds, and so many calls that were added or left out."""
_BRIEF_CALLS = 64
"""How soon it must show if there is no pattern, and the source is to bear it out."""


@dataclasses.dataclass
class Side:
    """The ranks that made the same call where the wrong pairs begin, with the calls of one of them."""

    ranks: list[int]
    member: MemberCalls
    kinds: str
    """A character for each call, which is the same for calls that are alike."""


@dataclasses.dataclass
class WrongPairing:
    window: CallWindow
    sides: tuple[Side, Side]
    start: int
    """The index in the window of the first pair of unlike calls."""
    end: int
    """The index after the last pair that it takes to show that they are wrong."""
    period: str
    """The kinds of the calls that had come round until `start`, or "" if they had no pattern."""
    may_be_chance: bool
    """Whether the calls alone would look the same if the ranks took the arms of a branch at random."""

    def call(self, side: Side, index: int) -> Call:
        return self.window.calls[side.member.calls[index]]

    def stretch(self, side: Side) -> str:
        return side.kinds[self.start : self.end]

    @property
    def before(self) -> str:
        """The kinds of the calls before `start`, in which all sides agree."""
        return self.sides[0].kinds[: self.start]

    @property
    def crossed(self) -> list[int]:
        """The index of each distinct pair of unlike calls, of which both had paired with their like before."""
        one, other = self.sides
        known = set(self.before)
        first_at: dict[tuple[str, str], int] = {}
        for index in range(self.start, self.end):
            pair = one.kinds[index], other.kinds[index]
            if pair[0] != pair[1] and known.issuperset(pair):
                first_at.setdefault(pair, index)
        return list(first_at.values())

    @property
    def displaces_others(self) -> bool:
        """Whether one of the first two calls goes on to pair with a third. Two that stand in for each other do not."""
        one, other = (side.kinds[self.start :] for side in self.sides)
        first = {one[0], other[0]}
        return any((ours in first) != (theirs in first) for ours, theirs in set(zip(one, other, strict=True)))

    @property
    def moves_steps(self) -> bool:
        """Whether calls of different optimizer steps have begun to pair, where the ranks had stepped together."""
        one, other = (side.member.steps[: self.end] for side in self.sides)
        offsets = list(map(operator.sub, one, other))
        settled_from = max(self.start - sequences.REPEATS * max(self.end - self.start, len(self.period)), 0)
        return len(set(offsets[settled_from : self.start])) == 1 and len(set(offsets[self.start - 1 :])) > 1


def find_wrong_pairing(job: Job, window: CallWindow) -> WrongPairing | None:
    """Return the first wrong pairing in a window. The job gives the source of the calls, and need have nothing else."""
    shifts = find_shifts(window_without_roles(job, window))
    return next((shift for shift in shifts if _are_of_one_iteration(job, shift)), None)


def find_shifts(window: CallWindow) -> Iterator[WrongPairing]:
    """Yield each pairing that may be wrong, as far as that can be told without the source."""
    kinds = _kinds_of_calls(window)
    length = len(kinds[0])
    start = 0
    while (start := min(sequences.first_difference(kinds[0], other, start) for other in kinds)) < length:
        largest, *others = _sides_at(window, kinds, start)
        for other in others:
            if shift := _shift_from(window, (largest, other), start):
                yield shift
        alike = {ord(other.kinds[start]): largest.kinds[start] for other in others}
        kinds = [one.translate(alike) for one in kinds]


def _kinds_of_calls(window: CallWindow) -> list[str]:
    """Return each member's calls, with one character for each place that calls are made from."""
    numbers: dict[Hashable, int] = {}
    characters = [chr(numbers.setdefault(_kind(call), len(numbers))) for call in window.calls]
    return ["".join(map(characters.__getitem__, member.calls)) for member in window.members]


def _kind(call: Call) -> Hashable:
    """Return what a call is known again by. DDP reduces the same gradients, whichever line starts the backward pass."""
    if operation_in(call.stack) == "backward":
        return call.op, call.shape, call.dtype
    return call.op, own_stack(call.stack)


def _sides_at(window: CallWindow, kinds: Sequence[str], index: int) -> list[Side]:
    """Group the members by the kind of call that they made at an index, the largest side first."""
    members = [
        Side(list(parse_ranks(member.ranks)), member, own) for member, own in zip(window.members, kinds, strict=True)
    ]
    sides: dict[str, Side] = {}
    for member in sorted(members, key=_largest_first):
        side = sides.setdefault(member.kinds[index], member)
        if side is not member:
            side.ranks += member.ranks
    return sorted(sides.values(), key=_largest_first)


def _largest_first(side: Side) -> tuple[int, int]:
    return -len(side.ranks), min(side.ranks)


def _shift_from(window: CallWindow, sides: tuple[Side, Side], start: int) -> WrongPairing | None:
    """Return the shift that begins with this pair of unlike calls, if one does."""
    period = sequences.period_of(sides[0].kinds[:start])
    one, other = (side.kinds[start:] for side in sides)
    length = _unless_shadowed(one, other, _length_in_a_pattern(one, other, period))
    length = length or _unless_shadowed(one, other, _length_of_lasting_shift(one, other))
    may_be_chance = length is None
    length = length or _unless_shadowed(one, other, _length_by_chance(one, other, among=sides[0].kinds[:start]))
    if length is None or start == 0:
        return None
    pairing = WrongPairing(window, sides, start=start, end=start + length, period=period, may_be_chance=may_be_chance)
    if all(pairing.call(sides[0], index).op == "barrier" for index in pairing.crossed):
        return None  # Barriers have no result that could be wrong, and ranks take turns by means of them.
    if not _really_pair(pairing):
        logger.debug("Calls from %d on are shifted, but not as the backend pairs them", window.first_seq + start)
        return None
    return pairing


def _unless_shadowed(one: str, other: str, length: int | None) -> int | None:
    return None if length is None or sequences.are_back_in_step(one[:length], other[:length]) else length


def _length_in_a_pattern(one: str, other: str, period: str) -> int | None:
    return _length_of_exchange(one, other, among=period, reach=_ROUNDS_TO_SHOW * len(period) + _ADDED_CALLS)


def _length_of_exchange(one: str, other: str, *, among: str, reach: int) -> int | None:
    length = sequences.length_of_exchange(one[:reach], other[:reach], among)
    return length if length and sequences.is_shifted(one[:length], other[:length]) else None


def _length_without_a_pattern(one: str, other: str, at_least: int = 0) -> int | None:
    lengths = (sequences.length_of_long_shift(*pair, at_least) for pair in ((one, other), (other, one)))
    return min(filter(None, lengths), default=None)


def _length_of_lasting_shift(one: str, other: str) -> int | None:
    """Return the length of a shift in which the calls go on differing.

    Where calls come round, one that merely stands in for another looks like a shift by a whole round.
    """
    unlike = sequences.unlike_run(one, other)
    next_unlike = sequences.first_difference(one, other, unlike)
    if unlike >= sequences.LONG_CALLS:
        return _length_without_a_pattern(one, other)
    return _length_without_a_pattern(one, other, at_least=next_unlike + 1) if next_unlike < len(one) else None


def _length_by_chance(one: str, other: str, *, among: str) -> int | None:
    """Return the length of a shift that only the source can bear out."""
    unlike = sequences.unlike_run(one, other)
    is_made_up_for = 1 < unlike < min(len(one), _BRIEF_CALLS) and sequences.is_shifted(one[:unlike], other[:unlike])
    exchange = _length_of_exchange(one, other, among=among, reach=_BRIEF_CALLS)
    return exchange or (unlike if is_made_up_for else _length_without_a_pattern(one, other))


def _really_pair(pairing: WrongPairing) -> bool:
    """Whether the backend pairs the calls as their numbers in the journals do, and can finish them."""
    one, other = pairing.sides
    for index in range(pairing.start, pairing.end):
        numbers = one.member.torch_seqs[index], other.member.torch_seqs[index]
        if all(numbers) and numbers[0] != numbers[1]:
            return False
        ours = pairing.call(one, index)
        theirs = pairing.call(other, index)
        has_as_many_bytes = ours.op == theirs.op and bytes_of(ours) is not None and bytes_of(ours) == bytes_of(theirs)
        if not (has_as_many_bytes or can_pair(ours, theirs)):
            return False
    return True


def _are_of_one_iteration(job: Job, pairing: WrongPairing) -> bool:
    """Whether the calls that pair with each other are different parts of an iteration, and not two ways to do one."""
    one, other = pairing.sides
    calls_at = {index: (pairing.call(one, index), pairing.call(other, index)) for index in pairing.crossed}
    first_calls = pairing.call(one, pairing.start), pairing.call(other, pairing.start)
    if are_alternatives(job, *first_calls) and not _begins_with_a_retry(job, pairing):
        return False
    if any(are_alternatives(job, *calls) for calls in calls_at.values()):
        return False
    in_sequence = [calls for calls in calls_at.values() if are_in_sequence(job, *calls)]
    if pairing.may_be_chance:
        return any(part_at_a_guard(job, *calls) for calls in in_sequence)
    if in_sequence:
        return True
    if all(share_a_test(job, *calls) for calls in calls_at.values()):
        return False
    # Where each call has a condition, one may stand in for the other whenever that is left out.
    if not pairing.displaces_others and all(can_both_be_passed(job, *calls) for calls in calls_at.values()):
        return False
    crossed_kinds = [(one.kinds[index], other.kinds[index]) for index in calls_at]
    # An arm that only takes part makes no step either, and nothing but the source shows it to be one.
    if pairing.moves_steps and all(has_source(job, call) for call in first_calls):
        return True
    return any(_share_each_step(pairing, kinds) for kinds in crossed_kinds)


def _begins_with_a_retry(job: Job, pairing: WrongPairing) -> bool:
    start = pairing.start
    for side, other in (pairing.sides, pairing.sides[::-1]):
        call = pairing.call(side, start)
        if is_a_retry(job, call, previous=pairing.call(side, start - 1), beside=pairing.call(other, start)):
            return True
    return False


def _share_each_step(pairing: WrongPairing, kinds: Sequence[str]) -> bool:
    """Whether each of the last few optimizer steps before the pairing had calls of all these kinds, in a pattern."""
    if not set(kinds).issubset(pairing.period):
        return False
    steps = pairing.sides[0].member.steps
    by_step: dict[int, set[str]] = {}
    for index in range(pairing.start - sequences.REPEATS * len(pairing.period), pairing.start):
        by_step.setdefault(steps[index], set()).add(pairing.before[index])
    whole_steps = list(by_step.values())[1:-1]
    return bool(whole_steps) and all(made.issuperset(kinds) for made in whole_steps)
