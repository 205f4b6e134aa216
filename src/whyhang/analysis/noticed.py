"""A rank that fails first may only be the one that noticed another's mistake.

Gloo aborts the rank that receives more than it expects, and NCCL's watchdog one that waits. An aborted rank leaves no
history, so the last calls of its peers have to tell.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.causes.absence import fatal_error
from whyhang.analysis.job import Job
from whyhang.analysis.positions import signature
from whyhang.analysis.stacks import has
from whyhang.model.diagnosis import Finding
from whyhang.model.history import Call, unpack_calls
from whyhang.model.process import Error, Process
from whyhang.model.ranks import name_ranks

_HABIT = 3
_MODELS_DIFFER = re.compile(r"DDP expects same model|appears not to match (sizes|strides)")
_CALLS_DIFFER = re.compile(r"mismatch between collectives|op\.preamble")
_RECEIVING_OBJECTS = (
    "all_gather_object", "broadcast_object_list", "gather_object", "recv_object_list", "scatter_object_list"
)  # fmt: skip
_SAME_CALLS = "Every rank must make the same collectives, in the same order, with the same size and type."
_READ_THE_LOG = (
    "Its last output says why, and `whyhang explain` on the job's log reads it. If that is `op.preamble.length`, the "
    "ranks passed different sizes to one collective: pad to a common size, or exchange the sizes first."
)


class _Witness(NamedTuple):
    """A rank that failed in a collective."""

    rank: int
    collective: tuple[str, int]
    call: Call
    usual: Call | None
    """What it had always called at this point of its loop."""

    @property
    def is_usual(self) -> bool:
        return self.usual is not None and signature(self.usual) == signature(self.call)


def explain_error(error: Error, failure: Finding) -> Finding:
    """`failure` blames the ranks that raised `error`, and stands unless that error is about their peers."""
    blameless = replace(failure, culprit_ranks=(), went_wrong_at=None, stuck_at=failure.went_wrong_at)
    if _MODELS_DIFFER.search(error.message):
        step = "Build the same model on every rank. Look for a size or a layer that depends on the rank or its data."
    elif _CALLS_DIFFER.search(error.message):
        step = _SAME_CALLS
    elif _was_receiving_an_object(error):
        summary = f"{failure.summary} That was while receiving an object, so the sender may be at fault."
        step = "See whether an earlier collective was made by some ranks only: this one then gets its bytes."
        return replace(blameless, confidence="possible", summary=summary, next_steps=(step,))
    else:
        return failure
    summary = f"{failure.summary} Whoever raises this has only noticed that the ranks differ."
    return replace(blameless, cause="collective_mismatch", summary=summary, next_steps=(step,))


def _was_receiving_an_object(error: Error) -> bool:
    c10d = "distributed/distributed_c10d.py"
    return has(error.stack, c10d, *_RECEIVING_OBJECTS) and not has(error.stack, c10d, "_object_to_tensor")


def explain_abort(job: Job, aborted: Sequence[int], crash: Finding) -> Finding:
    """`crash` blames the aborted rank, and stands only if every other rank is seen to have kept in step."""
    witnesses = [found for rank in sorted(job.ranks) if (found := _witness(rank, job.ranks[rank]))]
    agree = len(witnesses) > 1 and len({(one.collective, signature(one.call)) for one in witnesses}) == 1
    if len(witnesses) == job.world_size - 1 and (agree or all(one.is_usual for one in witnesses)):
        return replace(crash, next_steps=(_READ_THE_LOG, *crash.next_steps))
    was_aborted = f"{words.sentence(words.verb(aborted, 'was', 'were'))} killed by SIGABRT"
    odd = [one for one in witnesses if one.usual and not one.is_usual]
    if len(odd) == 1 and (peers := [one for one in witnesses if one.is_usual and _clash(one, odd[0])]):
        return _mismatch(job, odd[0], peers, f"{was_aborted}, as gloo does to a rank that receives too much.")
    return Finding(
        "rank_died",
        "possible",
        f"{was_aborted}. That may be a crash, or what another rank's mistake in a collective leads to.",
        waiting_ranks=crash.waiting_ranks,
        evidence=(*(_last_call(job, one) for one in (odd or witnesses)[:2]), *crash.evidence),
        next_steps=(_READ_THE_LOG, *crash.next_steps),
    )


def _witness(rank: int, process: Process) -> _Witness | None:
    history = process.history
    if history is None or not fatal_error(process):
        return None
    logs = [log for log in history.groups if log.recent and history.order[-2:] in (b"", log.recent[-2:])]
    if len(logs) != 1 or logs[0].issued is None:
        return None
    *before, call = (history.calls[place] for place in unpack_calls(logs[0].recent))
    followers = [now for last, now in itertools.pairwise(before) if last == before[-1]]
    usual = followers[0] if len(followers) >= _HABIT and len(set(map(signature, followers))) == 1 else None
    return _Witness(rank, (logs[0].name, logs[0].issued), call, usual)


def _clash(one: _Witness, other: _Witness) -> bool:
    return one.collective == other.collective and signature(one.call) != signature(other.call)


def _last_call(job: Job, one: _Witness) -> str:
    group, number = one.collective
    text = f"Rank {one.rank} failed in {words.describe_call(one.call)}, collective {number} of "
    text += f"{words.name_group(job, group)}, at {words.chain(job, one.call.stack)}"
    return text + (f"; it used to call {words.describe_call(one.usual)}." if one.usual and not one.is_usual else ".")


def _mismatch(job: Job, odd: _Witness, peers: Sequence[_Witness], abort: str) -> Finding:
    at, others = words.place_of(odd.call.stack), name_ranks([one.rank for one in peers])
    calls = [words.describe_call(one.call) for one in (odd, peers[0])]
    return Finding(
        "collective_mismatch",
        "likely",
        f"Rank {odd.rank} called {calls[0]}, where {others} called {calls[1]}.",
        (odd.rank,),
        tuple(sorted(set(job.ranks) - {odd.rank})),
        at,
        evidence=(_last_call(job, odd), _last_call(job, peers[0]), abort),
        next_steps=(_SAME_CALLS,),
        source=words.excerpt(job, at),
    )
