"""Whether the calls that two ranks made can be the two sides of one collective."""

import math
import re
from collections.abc import Hashable

from whyhang.analysis.live.states.frontier import RankRecord
from whyhang.knowledge.stacks import in_backward
from whyhang.knowledge.torch_frames import shadows_a_collective
from whyhang.model import Call

_EQUAL_SIZES = frozenset({"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"})
"""The operations to which every member must pass the same number of elements."""
_COPIES = frozenset({"all_gather", "broadcast"})
"""The operations that move bytes, whatever type each rank takes them for."""


def signature(call: Call) -> Hashable:
    """Return a key that is equal for calls that can pair."""
    if call.op not in _EQUAL_SIZES or call.shape is None:
        return call.op
    size = bytes_of(call) if call.op in _COPIES else None
    if size is not None:
        return call.op, size
    return call.op, math.prod(call.shape), call.dtype


def can_pair(one: Call, other: Call) -> bool:
    """Whether two calls agree in all that is known of both."""
    if _misses_gradients(one, other) or _misses_gradients(other, one):
        return False
    if one.op != other.op:
        return False
    if one.shape is None or other.shape is None or one.op not in _EQUAL_SIZES:
        return True
    if one.dtype is None or other.dtype is None:
        return math.prod(one.shape) == math.prod(other.shape)
    return signature(one) == signature(other)


def may_yet_pair(one: RankRecord, other: RankRecord, seq: int) -> bool:
    """Whether the backend may pair two ranks' calls with this number, although they differ.

    It may if they have as many bytes, or if the same two calls have finished together before.
    """
    ours = one.call(seq)
    theirs = other.call(seq)
    if ours is None or theirs is None:
        return False
    size = bytes_of(ours)
    if ours.op == theirs.op and size is not None and size == bytes_of(theirs):
        return True
    finished = min(one.completed, other.completed, seq - 1)
    for earlier in range(finished, 0, -1):
        our_earlier = one.call(earlier)
        their_earlier = other.call(earlier)
        if our_earlier is None or their_earlier is None:
            break
        if our_earlier == ours and their_earlier == theirs:
            return True
    return False


def bytes_of(call: Call) -> int | None:
    """Return the size of a call's input. The name of a type says how many bits it has."""
    if call.shape is None or call.dtype is None:
        return None
    if call.dtype == "bool":
        return math.prod(call.shape)
    bits = re.search(r"\d+", call.dtype)
    return math.prod(call.shape) * int(bits[0]) // 8 if bits else None


def _misses_gradients(ddp: Call, other: Call) -> bool:
    """Whether `ddp` is DDP's reduction of gradients, and `other` is known to be something else.

    Without a Flight Recorder the sizes of DDP's buckets are unknown, but only DDP itself can answer them.
    """
    is_ddp = ddp.shape is None and ddp.op == "all_reduce" and in_backward(ddp.stack)
    if not is_ddp or other.shape is None or not other.stack:
        return False
    return not in_backward(other.stack) and not shadows_a_collective(other.stack)
