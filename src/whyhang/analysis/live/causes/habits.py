"""Where a rank left its own pattern, read from the order of its calls over all groups."""

import collections
import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.states import signature
from whyhang.knowledge.stacks import own_code
from whyhang.model import Call, Frame, History, Job
from whyhang.model.history import unpack_calls

HABIT = 3
"""A call that has followed another this often is a rank's pattern."""
_LOOKBACK = 32
"""How many calls a rank may have finished since it left its pattern."""


class MissedCall(NamedTuple):
    expected: Call
    postponed: bool
    """It made the call after all, out of turn."""


def token(call: Call) -> Hashable:
    return site(call) if call.stack else signature(call)


def missed_call_of(history: History | None) -> MissedCall | None:
    """A call that had always come next, and in whose place the rank lately made another of its usual ones."""
    if history is None:
        return None
    calls = [history.calls[place] for place in unpack_calls(history.order)]
    tokens = list(map(token, calls))
    followers: dict[Hashable, collections.Counter[Hashable]] = collections.defaultdict(collections.Counter)
    lately = len(tokens) - len(history.pending) - _LOOKBACK
    for place, (last, now) in enumerate(itertools.pairwise(tokens), 1):
        usual = followers[last]
        if place >= lately and len(usual) == 1 and now not in usual:
            ((expected, times),) = usual.items()
            if times >= HABIT and followers[now].total() >= HABIT:
                rest_of_turn = itertools.takewhile(functools.partial(operator.ne, last), tokens[place:])
                return MissedCall(calls[tokens.index(expected)], expected in rest_of_turn)
        usual[now] += 1
    return None


def has_strayed(history: History) -> bool:
    """One of the rank's last calls has never before followed the call that it did, though others often have."""
    tokens = [token(history.calls[place]) for place in unpack_calls(history.order)]
    followers: dict[Hashable, collections.Counter[Hashable]] = collections.defaultdict(collections.Counter)
    iterations = list(itertools.pairwise(tokens))
    for last, now in iterations:
        followers[last][now] += 1
    return any(followers[last][now] == 1 and followers[last].total() > HABIT for last, now in iterations[-_LOOKBACK:])


def added_call(history: History, peers: History) -> Call | None:
    """One of a rank's last calls that it had never made, after many that it had, and that a peer has never made."""
    calls = [history.calls[place] for place in unpack_calls(history.order)]
    counts, known = collections.Counter(map(token, calls)), set(map(token, peers.calls))
    if max(counts.values(), default=0) < HABIT:
        return None
    settled = next(place for place, call in enumerate(calls) if counts[token(call)] >= HABIT)
    lately = calls[max(settled, len(calls) - _LOOKBACK) :]
    return next((call for call in lately if counts[token(call)] == 1 and token(call) not in known), None)


def is_one_turn_too_many(job: Job, calls: Sequence[Call], loop: Frame) -> bool:
    """The rank has made as many calls in this loop as it did each time before, and so would be expected to leave it."""

    def is_inside(call: Call) -> bool:
        frames = (frame for frame in own_code(call.stack) if frame.file == loop.file)
        return any(block.line == loop.line for frame in frames for block in job.source(frame).blocks)

    stays = [len(list(stay)) for inside, stay in itertools.groupby(calls, is_inside) if inside][-HABIT - 1 :]
    return len(stays) > HABIT and len(set(stays)) == 1 and is_inside(calls[-1])


def is_new(history: History | None, call: Call) -> bool:
    """The rank has made this call before, but never with this size and type."""
    calls = [history.calls[place] for place in unpack_calls(history.order)] if history else []
    before = [other for other in calls[: calls.index(call)] if site(other) == site(call)] if call in calls else []
    return len(before) >= HABIT
