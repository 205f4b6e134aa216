"""A rank that has left without an error may have been right to, though another then lost it.

Its last collective may have paired with one that only the other made, or the other may have gone on to make one alone.
A rank that leaves with an error in an object that it has received may be as innocent.
"""

from typing import NamedTuple

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.branches import guard_of
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.last_calls import by_journals, callers_of, explain_last_calls, have_met_before
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.frontier import RankRecord
from whyhang.model import Call, CollectiveId, Fact
from whyhang.model.history import unpack_calls
from whyhang.model.states import TRANSFERS


class Unanswered(NamedTuple):
    """The first collective of a group that others made, and a rank that left did not."""

    job: JobView
    """The job, with its journals for histories if it has any."""
    group: str
    call: Call
    departed: RankRecord
    level: list[int]
    """The ranks that made as many calls as the one that left, and that one."""
    ahead: list[int]

    @property
    def fact(self) -> Fact:
        return Fact("left_before", self.level, self.ahead, call=self.call, stack=self.call.stack)

    @property
    def callers(self) -> list[Node]:
        return callers_of(self.job, CollectiveId(self.group, self.departed.issued + 1))


def unanswered_calls(job: JobView, departed: int) -> list[Unanswered]:
    """Return a call for each group in which others went further than a rank that has left."""
    job = by_journals(job) or job
    history = job.ranks[departed].history if departed in job.ranks else None
    found = []
    for log in history.groups if history else ():
        records = job.frontier.records(log.name)
        own = records.get(departed)
        if own is None:
            continue
        level = sorted(rank for rank, record in records.items() if record.issued == own.issued)
        ahead = sorted(rank for rank, record in records.items() if record.issued > own.issued)
        call = records[ahead[0]].call(own.issued + 1) if ahead else None
        if call and call.op not in TRANSFERS:
            found.append(Unanswered(job, group=log.name, call=call, departed=own, level=level, ahead=ahead))
    return found


def explain_departure(job: JobView, departed: int) -> Candidate | None:
    """Return the candidate for calls that differed before a rank left, or None if it was in step until it did."""
    for one in unanswered_calls(job, departed):
        other = one.job.frontier.records(one.group)[one.ahead[0]]
        if seq := _first_wrongly_paired(one.job, one.departed, other):
            return explain_last_calls(one.job, CollectiveId(one.group, seq), key=site, ending=[one.fact])
        if candidate := _called_alone(one):
            return candidate
    return None


def explain_wrong_object(job: JobView, receiver: int, ending: Fact) -> Candidate | None:
    """Return the candidate for a rank that died of an object which it received, if that came from another call."""
    journals = by_journals(job)
    history = journals.ranks[receiver].history if journals and receiver in journals.ranks else None
    if journals is None or history is None:
        return None
    for log in history.groups:
        records = journals.frontier.records(log.name)
        own = RankRecord(history, log)
        last = own.call(own.issued)
        is_its_last_call = unpack_calls(history.order)[-1:] == unpack_calls(log.recent)[-1:]
        if last is None or last.op in TRANSFERS or not is_its_last_call:
            continue
        for other in records.values():
            if seq := _first_wrongly_paired(journals, own, other):
                return explain_last_calls(journals, CollectiveId(log.name, seq), key=site, ending=[ending])
    return None


def _first_wrongly_paired(job: JobView, own: RankRecord, other: RankRecord) -> int | None:
    """Return the number from which all of a rank's calls were made elsewhere than the other's, unless by design."""
    oldest = max(own.oldest_kept, other.oldest_kept)
    first = own.issued + 1
    while first > oldest and _are_made_apart(own.call(first - 1), other.call(first - 1)):
        first -= 1
    ours = own.call(first)
    theirs = other.call(first)
    if ours is None or theirs is None or have_met_before(own, other, first, site):
        return None
    have_always_differed = first == oldest < own.issued
    # Each side of `if rank == 0: ... else: ...` has its own lines.
    guard = guard_of(job, ours.stack, theirs.stack)
    plays_a_role = guard is not None and guard.about_rank and not guard.jumps
    return None if have_always_differed or plays_a_role else first


def _are_made_apart(one: Call | None, other: Call | None) -> bool:
    return one is not None and other is not None and bool(one.stack and other.stack) and site(one) != site(other)


def _called_alone(unanswered: Unanswered) -> Candidate | None:
    """Suspect ranks that a test of the rank led to a new call, unless they are the majority."""
    call = unanswered.call
    own = unanswered.departed
    last = own.call(own.issued)
    guard = guard_of(unanswered.job, call.stack, last.stack if last else ())
    if guard is None or not guard.about_rank or guard.jumps:
        return None
    if site(call) in map(site, own.history.calls) or len(unanswered.ahead) > len(unanswered.level):
        return None
    summary = Fact("added", unanswered.ahead, unanswered.level, call=call)
    return Candidate(
        "collective_mismatch",
        facts=[summary, unanswered.fact, Fact("branch_encloses", block=guard.block)],
        suspects=unanswered.ahead,
        went_wrong_at=guard.frame,
        involved=list(unanswered.job.ranks),
        branch=guard.block,
        rule="called_alone_at_the_end",
    )
