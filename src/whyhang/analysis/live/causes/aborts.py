"""A rank that was aborted may only be the one that noticed another's mistake.

Gloo aborts the rank that receives more than it expects, and NCCL's watchdog one that waits. An aborted rank leaves no
history, so the last calls of its peers have to tell.
"""

import itertools
from typing import NamedTuple

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.habits import HABIT, has_strayed
from whyhang.analysis.live.states import FailureSignal, JobView, ranks_of, signature
from whyhang.analysis.live.states.endings import failure
from whyhang.knowledge.stacks import place_of
from whyhang.model import Call, Fact, Process
from whyhang.model.history import unpack_calls


class _Witness(NamedTuple):
    """A rank that failed in a collective, or waits in one."""

    rank: int
    collective: tuple[str, int]
    call: Call
    usual: Call | None
    """What it had always called at this point of its loop."""
    strayed: bool
    """Shortly before, it did something that it had never done."""

    @property
    def is_usual(self) -> bool:
        return self.usual is not None and signature(self.usual) == signature(self.call)


def explain_abort(job: JobView, failure_signal: FailureSignal, crash: Candidate) -> Candidate:
    """`crash` suspects the aborted rank, and stands only if every other rank is seen to have kept in step."""
    if any(state.process and state.process.finished for state in failure_signal.states[:1]):
        return crash
    witnesses = [found for rank in sorted(job.ranks) if (found := _witness(rank, job.ranks[rank]))]
    calls = {(one.collective, site(one.call), signature(one.call)) for one in witnesses}
    in_step = (len(witnesses) > 1 and len(calls) == 1) or all(one.is_usual and not one.strayed for one in witnesses)
    if len(witnesses) == job.world_size - 1 and in_step:
        return crash._replace(facts=[Fact("read_its_log"), *crash.facts])
    aborted, outlier = ranks_of(failure_signal.states), [one for one in witnesses if one.usual and not one.is_usual]
    if len(outlier) == 1 and (peers := [one for one in witnesses if one.is_usual and _clash(one, outlier[0])]):
        first = Fact(
            "size", [outlier[0].rank], [one.rank for one in peers], call=outlier[0].call, other_call=peers[0].call
        )
        facts = [first, _last_call(outlier[0]), _last_call(peers[0]), Fact("received_too_much", aborted)]
        return Candidate(
            "collective_mismatch", facts, [outlier[0].rank], place_of(outlier[0].call.stack), involved=list(job.ranks)
        )
    facts = [
        Fact("aborted", aborted),
        Fact("read_its_log"),
        *map(_last_call, (outlier or witnesses)[:2]),
        *crash.facts[1:],
    ]
    return Candidate("rank_died", facts, basis="inferred")


def _witness(rank: int, process: Process) -> _Witness | None:
    history = process.history
    if history is None or not (failure(process) or history.pending):
        return None
    logs = [log for log in history.groups if log.recent and history.order[-2:] in (b"", log.recent[-2:])]
    if len(logs) != 1 or logs[0].issued is None:
        return None
    *before, call = (history.calls[place] for place in unpack_calls(logs[0].recent))
    followers = [now for last, now in itertools.pairwise(before) if last == before[-1]]
    usual = followers[0] if len(followers) >= HABIT and len(set(map(signature, followers))) == 1 else None
    return _Witness(rank, (logs[0].name, logs[0].issued), call, usual, has_strayed(history))


def _clash(one: _Witness, other: _Witness) -> bool:
    return one.collective == other.collective and signature(one.call) != signature(other.call)


def _last_call(one: _Witness) -> Fact:
    (group, number), usual = one.collective, None if one.is_usual else one.usual
    return Fact("failed_in", [one.rank], (), (), one.call, usual, group, one.call.stack, number=number)
