"""Patterns in sequences of calls. Each call is one character, so that a string's own searches do the work."""

import itertools
import operator

REPEATS = 3
"""How many times in a row calls must have come round to count as a pattern."""
_MAX_SHIFT = 512
"""The most calls that a rank is taken to have added or skipped at once."""
LONG_CALLS = 16
_LONG_CHANGES = 4
"""A shift is beyond chance once it has lasted for so many calls, with so many changes from one call to another."""


def first_difference(one: str, other: str, start: int) -> int:
    """Return the first index from `start` at which two sequences of one length differ, or else that length."""
    if one[start:] == other[start:]:
        return len(one)
    return next(itertools.compress(itertools.count(start), map(operator.ne, one[start:], other[start:])))


def unlike_run(one: str, other: str) -> int:
    """Return for how many calls two sequences differ before they first agree."""
    return next(itertools.compress(itertools.count(), map(operator.eq, one, other)), len(one))


def are_back_in_step(one: str, other: str) -> bool:
    """Whether the first two calls, which differ, each pair with their like before the sequences differ again."""
    unlike = unlike_run(one, other)
    return {one[0], other[0]}.issubset(one[unlike : first_difference(one, other, unlike)])


def reach_of_shift(ahead: str, behind: str, count: int) -> int:
    """Return how far `behind` goes on as `ahead` does, once it has dropped so many calls."""
    return count + first_difference(ahead[: len(behind) - count], behind[count:], 0)


def period_of(calls: str) -> str:
    """Return the longest round of calls that a sequence ends with `REPEATS` times, or "" if there is none."""
    for length in range(len(calls) // REPEATS, 0, -1):
        period = calls[-length:]
        if calls.endswith(period * REPEATS):
            return period[: (period * 2).index(period, 1)]  # It may itself be a shorter round, repeated.
    return ""


def surplus(ahead: str, behind: str) -> int | None:
    """Return the fewest calls that `behind` must drop from its start to go on as `ahead` does, if any will do."""
    return next((count for count in range(1, len(behind)) if ahead.startswith(behind[count:])), None)


def is_shifted(one: str, other: str) -> bool:
    """Whether two sequences of one length are the same calls, with one ahead by no more than half of them."""
    counts = (surplus(one, other), surplus(other, one))
    return any(count is not None and 2 * count <= len(one) + 1 for count in counts)


def length_of_exchange(one: str, other: str, among: str) -> int | None:
    """Return after how many pairs the calls `among` that one side paired with others have been so paired by both."""
    ours = set()
    theirs = set()
    for length, (our_call, their_call) in enumerate(zip(one, other, strict=True), start=1):
        if our_call != their_call and our_call in among and their_call in among:
            ours.add(our_call)
            theirs.add(their_call)
            if ours == theirs:
                return length
    return None


def length_of_long_shift(ahead: str, behind: str, at_least: int = 0) -> int | None:
    """Return after how many pairs it is beyond chance that `behind` makes the calls of `ahead`, only later."""
    changes = itertools.compress(itertools.count(2), map(operator.ne, ahead, ahead[1:]))
    with_enough_changes = next(itertools.islice(changes, _LONG_CHANGES - 1, None), None)
    if with_enough_changes is None or len(ahead) < LONG_CALLS:
        return None
    length = max(with_enough_changes, LONG_CALLS, at_least)
    shift = behind.find(ahead[:length], 1, length + min(length, _MAX_SHIFT))
    return shift + length if shift > 0 else None
