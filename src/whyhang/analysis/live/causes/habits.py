"""Where a rank left its own pattern, read from the order of its calls over all groups."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.states import signature
from whyhang.knowledge.stacks import own_code
from whyhang.model import Call, Frame, History, Job
from whyhang.model.history import unpack_calls

HABIT = 3
"""How many times a call must have followed another for that to count as the rank's pattern."""
_RECENT_CALLS = 32
"""How many calls a rank may have finished since it left its pattern. An older change did not hang the job."""

_Followers = dict[Hashable, collections.Counter[Hashable]]
"""How often each token came next, by the token of the call before it."""


class MissedCall(NamedTuple):
    """A call that a rank did not make where it always had."""

    expected: Call
    postponed: bool
    """Whether the rank made the call after all, later in the same iteration."""


def token(call: Call) -> Hashable:
    """Return a value that is equal for repeats of one call: its site, or its signature where it has no stack."""
    return site(call) if call.stack else signature(call)


def _calls_in_order(history: History) -> list[Call]:
    return [history.calls[index] for index in unpack_calls(history.order)]


def missed_call_of(history: History | None) -> MissedCall | None:
    """Return a call that had always come next, and in whose place the rank lately made another of its usual ones."""
    if history is None:
        return None
    calls = _calls_in_order(history)
    tokens = [token(call) for call in calls]
    first_recent = len(tokens) - len(history.pending) - _RECENT_CALLS
    followers: _Followers = collections.defaultdict(collections.Counter)
    for index, (previous, current) in enumerate(itertools.pairwise(tokens), start=1):
        usual = followers[previous]
        if index >= first_recent and len(usual) == 1 and current not in usual:
            expected = next(iter(usual))
            if usual[expected] >= HABIT and followers[current].total() >= HABIT:
                postponed = _comes_before(tokens[index:], wanted=expected, limit=previous)
                return MissedCall(calls[tokens.index(expected)], postponed)
        usual[current] += 1
    return None


def _comes_before(tokens: Sequence[Hashable], wanted: Hashable, limit: Hashable) -> bool:
    """Whether `wanted` is among `tokens`, before the first `limit`."""
    return wanted in itertools.takewhile(lambda other: other != limit, tokens)


def has_strayed(history: History) -> bool:
    """Whether one of a rank's last calls came after a call that it had never followed, though others often had."""
    pairs = list(itertools.pairwise(token(call) for call in _calls_in_order(history)))
    followers: _Followers = collections.defaultdict(collections.Counter)
    for previous, current in pairs:
        followers[previous][current] += 1
    for previous, current in pairs[-_RECENT_CALLS:]:
        if followers[previous][current] == 1 and followers[previous].total() > HABIT:
            return True
    return False


def added_call(history: History, peer_history: History) -> Call | None:
    """Return a recent call that a rank made only once, after it had settled into a pattern, and a peer never made."""
    calls = _calls_in_order(history)
    counts = collections.Counter(map(token, calls))
    first_usual = next((index for index, call in enumerate(calls) if counts[token(call)] >= HABIT), None)
    if first_usual is None:
        return None
    made_by_peer = set(map(token, peer_history.calls))
    first_recent = max(first_usual, len(calls) - _RECENT_CALLS)
    for call in calls[first_recent:]:
        if counts[token(call)] == 1 and token(call) not in made_by_peer:
            return call
    return None


def is_one_iteration_too_many(job: Job, calls: Sequence[Call], loop: Frame) -> bool:
    """Whether `calls` end with as many in this loop as it had each time before, so that the loop should be over."""

    def is_inside(call: Call) -> bool:
        frames = (frame for frame in own_code(call.stack) if frame.file == loop.file)
        return any(block.line == loop.line for frame in frames for block in job.source(frame).blocks)

    run_lengths = [len(list(run)) for inside, run in itertools.groupby(calls, is_inside) if inside]
    if len(run_lengths) <= HABIT or not is_inside(calls[-1]):
        return False
    *earlier, current = run_lengths
    return all(length == current for length in earlier[-HABIT:])


def usual_call_in_place_of(call: Call, before: Sequence[Call]) -> Call | None:
    """Return the call that was made in the place of this one the last time round.

    One line may make several calls in a row, as for each tensor of a model or a metric, so their places count too.
    """
    line = own_code(call.stack)
    runs = itertools.groupby([*before, call], lambda one: own_code(one.stack))
    *earlier, current = (list(run) for made_at, run in runs if made_at == line)
    place = len(current) - 1
    if earlier and place < len(earlier[-1]) and earlier[-1][place].op == call.op:
        return earlier[-1][place]
    latest = [one for one in before if site(one) == site(call)][-HABIT:]
    return latest[0] if len(latest) == HABIT and len(set(latest)) == 1 else None


def has_a_new_size(history: History | None, call: Call) -> bool:
    """Whether a rank had often made this call before it first made it with this size and type."""
    if history is None:
        return False
    calls = _calls_in_order(history)
    if call not in calls:
        return False
    earlier = calls[: calls.index(call)]
    return sum(site(other) == site(call) for other in earlier) >= HABIT
