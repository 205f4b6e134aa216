"""A rank that was aborted may only be the one that noticed another's mistake.

Gloo aborts the rank that receives more than it expects, and NCCL's watchdog one that waits. On gloo, the journals show
what each rank called. Without them, the last calls of the aborted rank's peers have to tell.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.analysis.event_log import FailureSignal, ranks_of
from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.clashes import explain_clash
from whyhang.analysis.live.causes.habits import HABIT, has_strayed
from whyhang.analysis.live.states import JobView, signature
from whyhang.analysis.live.states.endings import failure
from whyhang.knowledge.events.torch import ABORTED
from whyhang.knowledge.stacks import place_of
from whyhang.model import Call, CollectiveId, Fact, Process
from whyhang.model.history import unpack_calls

_MAX_CALLS_SHOWN = 2
_SIZED_BY_EACH_RANK = frozenset({"all_to_all", "gather", "scatter"})
"""The operations whose sizes we do not compare, so that calls which seem to agree may yet have aborted a rank."""


class _LastCall(NamedTuple):
    """The collective in which a rank failed, or still waits."""

    rank: int
    collective: CollectiveId
    call: Call
    usual: Call | None
    """The call that the rank had always made at this point of its loop."""
    has_strayed: bool
    """Whether, shortly before, the rank did something that it had never done."""

    @property
    def is_usual(self) -> bool:
        return self.usual is not None and signature(self.usual) == signature(self.call)

    def clashes_with(self, other: "_LastCall") -> bool:
        return self.collective == other.collective and signature(self.call) != signature(other.call)

    def as_fact(self) -> Fact:
        return Fact(
            "failed_in",
            [self.rank],
            call=self.call,
            other_call=None if self.is_usual else self.usual,
            group=self.collective.group,
            stack=self.call.stack,
            number=self.collective.seq,
        )


def explain_abort(job: JobView, abort: FailureSignal, crash: Candidate) -> Candidate:
    """Decide whether to keep `crash`, the candidate that suspects the aborted rank.

    A clash that is on record decides. Of the other rules, those that clear the peers come first: only a peer that is
    out of step can have caused the abort.
    """
    process = abort.states[0].process if abort.states else None
    if process and process.finished:
        return crash._replace(rule="aborted_after_finishing")

    aborted = ranks_of(abort.states)
    if clash := explain_clash(job, aborted, ending=[Fact("aborted_for_it", aborted)]):
        return clash
    last_calls = _last_calls(job)
    return (
        _peers_kept_in_step(job, last_calls, crash)
        or _one_peer_broke_its_habit(job, last_calls, aborted)
        or _abort_unexplained(job, last_calls, aborted, crash)
    )


def _peers_kept_in_step(job: JobView, last_calls: list[_LastCall], crash: Candidate) -> Candidate | None:
    """Suspect the aborted rank if every other rank is seen to have made the right call."""
    if len(last_calls) != job.world_size - 1 or any(last.call.op in _SIZED_BY_EACH_RANK for last in last_calls):
        return None
    distinct = {(last.collective, site(last.call), signature(last.call)) for last in last_calls}
    all_agree = len(last_calls) > 1 and len(distinct) == 1
    all_as_usual = all(last.is_usual and not last.has_strayed for last in last_calls)
    if not all_agree and not all_as_usual:
        return None
    return crash._replace(facts=[Fact("read_its_log"), *crash.facts], rule="peers_kept_in_step")


def _one_peer_broke_its_habit(job: JobView, last_calls: list[_LastCall], aborted: Sequence[int]) -> Candidate | None:
    """Suspect the only rank whose call was not its usual one, if that call clashes with another's."""
    unusual = _unusual(last_calls)
    if len(unusual) != 1:
        return None
    outlier = unusual[0]
    peers = [last for last in last_calls if last.is_usual and last.clashes_with(outlier)]
    if not peers:
        return None
    summary = Fact("size", [outlier.rank], [peer.rank for peer in peers], call=outlier.call, other_call=peers[0].call)
    return Candidate(
        "collective_mismatch",
        facts=[summary, outlier.as_fact(), peers[0].as_fact(), Fact("received_too_much", aborted)],
        suspects=[outlier.rank],
        went_wrong_at=place_of(outlier.call.stack),
        involved=list(job.ranks),
        rule="one_peer_broke_its_habit",
    )


def _abort_unexplained(
    job: JobView, last_calls: list[_LastCall], aborted: Sequence[int], crash: Candidate
) -> Candidate:
    shown = (_unusual(last_calls) or last_calls)[:_MAX_CALLS_SHOWN]
    facts = [Fact(ABORTED.name, aborted), Fact("read_its_log")]
    facts += _last_in_journals(job, aborted[:1] if shown else [*aborted[:1], *sorted(job.ranks)])
    facts += [last.as_fact() for last in shown]
    facts += crash.facts[1:]
    return Candidate("rank_died", facts, basis="inferred", rule="abort_unexplained")


def _last_in_journals(job: JobView, ranks: Sequence[int]) -> list[Fact]:
    """Return the last calls of the first few of these ranks that have a journal."""
    facts = []
    for rank in dict.fromkeys(ranks):
        journal = job.ranks[rank].journal if rank in job.ranks else None
        if journal and journal.order:
            call = journal.calls[unpack_calls(journal.order[-2:])[0]]
            facts.append(Fact("last_called", [rank], call=call, stack=call.stack))
    return facts[:_MAX_CALLS_SHOWN]


def _unusual(last_calls: list[_LastCall]) -> list[_LastCall]:
    return [last for last in last_calls if last.usual and not last.is_usual]


def _last_calls(job: JobView) -> list[_LastCall]:
    found = (_last_call(rank, job.ranks[rank]) for rank in sorted(job.ranks))
    return [last for last in found if last]


def _last_call(rank: int, process: Process) -> _LastCall | None:
    """Return the last call of a rank that failed or waits, if its history shows which group that was in."""
    history = process.history
    if history is None or not (failure(process) or history.pending):
        return None
    # A packed call takes two bytes.
    groups = [group for group in history.groups if group.recent and history.order[-2:] in (b"", group.recent[-2:])]
    if len(groups) != 1 or groups[0].issued is None:
        return None
    calls = [history.calls[index] for index in unpack_calls(groups[0].recent)]
    return _LastCall(
        rank=rank,
        collective=CollectiveId(groups[0].name, groups[0].issued),
        call=calls[-1],
        usual=_usual_next_call(calls[:-1]),
        has_strayed=has_strayed(history),
    )


def _usual_next_call(calls: list[Call]) -> Call | None:
    """Return the call that has always followed the last of `calls`, if that has happened often enough."""
    followers = [following for call, following in itertools.pairwise(calls) if call == calls[-1]]
    if len(followers) >= HABIT and len({signature(call) for call in followers}) == 1:
        return followers[0]
    return None
