"""Bottoms made of operations: which kind each is, and the rendezvous."""

from collections.abc import Sequence

from whyhang.analysis.live.causes.candidates import MAX_GROUPS, Candidate, waiting
from whyhang.analysis.live.causes.cycles import explain_cycle
from whyhang.analysis.live.causes.mismatch import explain_mismatch
from whyhang.analysis.live.causes.streams import explain_arrived
from whyhang.analysis.live.graph import Operation, RootCause
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.stacks import place_of
from whyhang.model import Fact
from whyhang.model.ranks import format_ranks, parse_ranks
from whyhang.model.states import RENDEZVOUS, TRANSFERS


def explain_operations(job: JobView, root_cause: RootCause) -> Candidate:
    operations = [node.operation for node in root_cause.operations if node.operation]
    if rendezvous := [operation for operation in operations if operation.op in RENDEZVOUS]:
        return _rendezvous(job, root_cause, rendezvous, operations)
    if clashing := [operation for operation in operations if operation.rivals]:
        first = min(clashing, key=lambda operation: operation.seq or 0)
        rivals = set(first.rivals)
        return explain_mismatch(job, root_cause, [first, *(op for op in operations if not rivals.isdisjoint(op.ranks))])
    if not any(node.targets for node in root_cause.nodes):
        return explain_arrived(job, root_cause, operations)
    inferred = any(operation.group is None for operation in operations)
    if inferred and len(operations) > 1 and not any(operation.op in TRANSFERS for operation in operations):
        return explain_mismatch(job, root_cause, operations)
    return explain_cycle(job, root_cause)


def _rendezvous(
    job: JobView, root_cause: RootCause, meetings: list[Operation], operations: list[Operation]
) -> Candidate:
    call, parties = meetings[0].position.call, sorted(operations, key=lambda operation: len(operation.waiters))
    suspects: Sequence[int] = ()
    if len(parties) == 1:
        suspects, details = settings_that_differ(job)
        fact = Fact("told_otherwise" if suspects else "no_connection", suspects, call=call)
    else:
        if len(parties[0].waiters) < len(parties[-1].waiters):
            suspects = [rank for party in parties[:-1] for rank in party.ranks]
        elif len(meetings) == 1:
            suspects = [rank for party in parties if party is not meetings[0] for rank in party.ranks]
        others = [party for party in parties if party is not meetings[-1]][-1]
        kind = "other_members" if others.op == call.op else "went_elsewhere"
        fact = Fact(kind, meetings[-1].ranks, others.ranks, call=call, other_call=others.position.call)
        details = [*_groups_asked_for(meetings), Fact("same_groups" if call.op == "new_group" else "init_first")]
        everyone = sorted(rank for meeting in meetings for rank in meeting.ranks)
        if meetings[1:] and {_members_asked_for(meeting) for meeting in meetings} == {format_ranks(everyone)}:
            fact = Fact("named_apart", everyone)
            if "use_local_synchronization" in job.source(place_of(call.stack)).text:  # Then every rank kept the rules.
                suspects, details[-1] = (), Fact("count_together")
    meeting = next((m for m in meetings if set(m.ranks) & set(suspects)), meetings[0])
    stuck = next((w for party in parties for w in party.waiters if w.rank in suspects), meeting.waiters[0])
    facts = [fact, *waiting(root_cause.waiters), *details]
    return Candidate("rendezvous", facts, suspects, place_of(meeting.position.call.stack), place_of(stuck.stack))


def _members_asked_for(meeting: Operation) -> str | None:
    process = meeting.waiters[0].process
    return process.rendezvous.groups[-1] if process and process.rendezvous and process.rendezvous.groups else None


def _groups_asked_for(meetings: list[Operation]) -> list[Fact]:
    asked = ((meeting.ranks, meeting.waiters[0].process) for meeting in meetings[:MAX_GROUPS])
    groups = ((ranks, process.rendezvous.groups) for ranks, process in asked if process and process.rendezvous)
    return [Fact("asked_for", ranks, parse_ranks(made[-1]), number=len(made)) for ranks, made in groups if made]


def settings_that_differ(job: JobView) -> tuple[list[int], list[Fact]]:
    """The minority, if the ranks disagree on where to meet or on how many they are, and what each was told."""
    told: dict[tuple[int | None, str | None], list[int]] = {}
    for rank, process in job.ranks.items():
        if process.rendezvous and process.rendezvous.address:
            address = process.rendezvous.address
            # Nodes may know the master by different names.
            told.setdefault((process.world_size, address if process.rendezvous.local else None), []).append(rank)
    if len(told) < 2:
        return [], []
    sides = sorted(told.items(), key=lambda item: -len(item[1]))
    facts = [Fact("told", ranks, number=size, names=[at] if at else ()) for (size, at), ranks in sides[:MAX_GROUPS]]
    return [rank for _, ranks in sides[1:] for rank in ranks] if len(sides[0][1]) > len(sides[1][1]) else [], facts
