"""A rank that has left without an error may have been right to, though another then lost it.

Its last collective may have paired with one that only the other made, or the other may have gone on to make one alone.
"""

from collections.abc import Sequence

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.branches import guard_of
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.last_calls import by_journals, explain_last_calls, have_met_before
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.frontier import RankRecord
from whyhang.model import Call, CollectiveId, Fact
from whyhang.model.states import TRANSFERS


def explain_departure(job: JobView, departed: int) -> Candidate | None:
    """Return the candidate for calls that differed before a rank left, or None if it was in step until it did."""
    job = by_journals(job) or job
    history = job.ranks[departed].history if departed in job.ranks else None
    for log in history.groups if history else ():
        records = job.frontier.records(log.name)
        own = records.get(departed)
        if own is None:
            continue
        ahead = {rank: record for rank, record in records.items() if record.issued > own.issued}
        if not ahead:
            continue
        other = ahead[min(ahead)]
        unanswered = other.call(own.issued + 1)
        if unanswered is None or unanswered.op in TRANSFERS:
            continue
        level = sorted(rank for rank, record in records.items() if record.issued == own.issued)
        left = Fact("left_before", level, sorted(ahead), call=unanswered, stack=unanswered.stack)
        if seq := _first_wrongly_paired(job, own, other):
            return explain_last_calls(job, CollectiveId(log.name, seq), key=site, ending=[left])
        if candidate := _called_alone(job, own, left=left, ahead=sorted(ahead), call=unanswered):
            return candidate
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


def _called_alone(job: JobView, own: RankRecord, *, left: Fact, ahead: Sequence[int], call: Call) -> Candidate | None:
    """Suspect ranks that a test of the rank led to a new call, unless they are the majority."""
    last = own.call(own.issued)
    guard = guard_of(job, call.stack, last.stack if last else ())
    is_new = site(call) not in map(site, own.history.calls)
    if guard is None or not guard.about_rank or guard.jumps or not is_new or len(ahead) > len(left.ranks):
        return None
    return Candidate(
        "collective_mismatch",
        facts=[Fact("added", ahead, left.ranks, call=call), Fact("branch_encloses", block=guard.block), left],
        suspects=ahead,
        went_wrong_at=guard.frame,
        involved=list(job.ranks),
        branch=guard.block,
        rule="called_alone_at_the_end",
    )
