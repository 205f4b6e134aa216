"""Calls in the journals that cannot pair, and for which gloo has aborted a rank or raised an error in it."""

from collections.abc import Hashable, Sequence

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.habits import has_a_new_size
from whyhang.analysis.live.causes.last_calls import by_journals, explain_last_calls, have_met_before
from whyhang.analysis.live.states import JobView, signature
from whyhang.analysis.live.states.endings import is_news_of_a_peer
from whyhang.analysis.live.states.frontier import RankRecord
from whyhang.analysis.live.states.pairing import bytes_of, can_pair
from whyhang.knowledge.stacks import place_of
from whyhang.model import Call, CollectiveId, Fact, Process
from whyhang.model.states import TRANSFERS

_MAX_IN_FLIGHT = 64
"""How many calls a rank may have made after the one that ends it, without waiting for them."""
_MAX_NOTICERS = 4
"""How many of the ranks that noticed are compared with all the others. One clash can end thousands."""


def explain_clash(job: JobView, noticed_by: Sequence[int], ending: Sequence[Fact]) -> Candidate | None:
    """Return the candidate for a clash among the last calls of the ranks that noticed, if the journals show one."""
    journals = by_journals(job)
    if journals is None:
        return None
    for rank in noticed_by[:_MAX_NOTICERS]:
        history = journals.ranks[rank].history if rank in journals.ranks else None
        for log in history.groups if history else ():
            seq = _first_clash(journals, rank, log.name)
            if seq is None:
                continue
            collective = CollectiveId(log.name, seq)
            call = journals.frontier.records(log.name)[rank].call(seq)
            if call and call.op in TRANSFERS:
                return _sent_too_much(journals, collective, receiver=rank, ending=ending)
            return explain_last_calls(journals, collective, key=signature, ending=ending)
    return None


def explain_vanishing(job: JobView) -> Candidate | None:
    """Return the candidate for a clash among the last calls of ranks that are gone without a word.

    Where a shell started them, nobody tells us that they were aborted.
    """
    gone = sorted(rank for rank, process in job.ranks.items() if process.journal and _has_vanished(process))
    return explain_clash(job, gone, ending=[Fact("vanished_for_it", gone)]) if gone else None


def _has_vanished(process: Process) -> bool:
    return process.state == "exited" and process.status is None and not process.finished and not process.fatal_error


def _first_clash(job: JobView, rank: int, group: str) -> int | None:
    """Return the number of the first of a rank's last calls in a group that clashes with another member's."""
    records = job.frontier.records(group)
    own = records[rank]
    others = [(record, _last_before_any_news(job.ranks[peer], record)) for peer, record in records.items()]
    for seq in range(max(own.issued - _MAX_IN_FLIGHT, 0) + 1, own.issued + 1):
        for record, last in others:
            # A pair that gloo has let pass before did not end the job now.
            if seq <= last and _clash(own, record, seq) and not have_met_before(own, record, seq, _kind_and_size):
                return seq
    return None


def _kind_and_size(call: Call) -> Hashable:
    return bytes_of(call) if call.op in TRANSFERS else signature(call)


def _last_before_any_news(process: Process, record: RankRecord) -> int:
    """Return the number of a rank's last call, not counting one that it made while handling the loss of a peer."""
    tidied_up = any(error.during == "waiting" and is_news_of_a_peer(process, error) for error in process.errors)
    return record.issued - 1 if tidied_up else record.issued


def _clash(own: RankRecord, other: RankRecord, seq: int) -> bool:
    ours = own.call(seq)
    theirs = other.call(seq)
    if ours is None or theirs is None:
        return False
    if ours.op not in TRANSFERS:
        return not can_pair(ours, theirs)
    room = bytes_of(ours)
    return ours.op == "recv" and room is not None and (bytes_of(theirs) or 0) > room


def _sent_too_much(job: JobView, transfer: CollectiveId, *, receiver: int, ending: Sequence[Fact]) -> Candidate:
    """Describe a send that was larger than its receive, and suspect the side whose size has changed, if one has."""
    records = job.frontier.records(transfer.group)
    calls = {rank: call for rank, record in records.items() if (call := record.call(transfer.seq))}
    sender = next(rank for rank in calls if rank != receiver)
    changed = [rank for rank, call in calls.items() if has_a_new_size(records[rank].history, call)]
    suspects = changed if len(changed) == 1 else []
    facts = [Fact("sent_too_much", [sender], [receiver], call=calls[sender], other_call=calls[receiver])]
    facts += [Fact("transferred", [rank], call=call, stack=call.stack) for rank, call in calls.items()]
    return Candidate(
        "collective_mismatch",
        facts=[*facts, *ending],
        suspects=suspects,
        went_wrong_at=place_of(calls[suspects[0] if suspects else sender].stack),
        involved=list(job.ranks),
        rule="sent_too_much",
    )
