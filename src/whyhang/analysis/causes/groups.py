"""Bottoms made of operations: which kind each is, and the rendezvous."""

from collections.abc import Sequence

from whyhang.analysis.causes import words
from whyhang.analysis.causes.cycles import explain_cycle
from whyhang.analysis.causes.mismatch import explain_mismatch
from whyhang.analysis.causes.streams import explain_arrived
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Operation
from whyhang.analysis.positions import TRANSFERS
from whyhang.analysis.stacks import RENDEZVOUS
from whyhang.model.diagnosis import Finding
from whyhang.model.ranks import name_ranks, parse_ranks

SAME_GROUPS = "Every rank must call new_group for every group, in the same order, even for groups that it is not in."


def explain_operations(job: Job, bottom: Bottom) -> Finding:
    operations = [node.operation for node in bottom.operations if node.operation]
    if rendezvous := [operation for operation in operations if operation.op in RENDEZVOUS]:
        return _rendezvous(job, bottom, rendezvous, operations)
    if clashing := [operation for operation in operations if operation.rivals]:
        first = min(clashing, key=lambda operation: operation.seq or 0)
        rivals = set(first.rivals)
        return explain_mismatch(job, bottom, [first, *(op for op in operations if not rivals.isdisjoint(op.ranks))])
    if not any(node.targets for node in bottom.nodes):
        return explain_arrived(job, bottom, operations)
    inferred = any(operation.group is None for operation in operations)
    if inferred and len(operations) > 1 and not any(operation.op in TRANSFERS for operation in operations):
        return explain_mismatch(job, bottom, operations)
    return explain_cycle(job, bottom)


def _rendezvous(job: Job, bottom: Bottom, meetings: list[Operation], operations: list[Operation]) -> Finding:
    op, parties = meetings[0].op, sorted(operations, key=lambda operation: len(operation.waiters))
    evidence = words.describe_waiters(job, bottom.waiters)
    culprits: Sequence[int] = ()
    if len(parties) == 1:
        culprits, differences = settings_that_differ(job)
        evidence += differences
        summary = f"Every rank is in {op}, but they do not connect."
        step = "Check that all ranks use one address, port and world size, and that GLOO_SOCKET_IFNAME and "
        step += "NCCL_SOCKET_IFNAME name an interface that the others can reach: `whyhang doctor` tests it."
        if culprits:
            summary = f"Every rank is in {op}, but {name_ranks(culprits)} got another address or world size."
            step = "Give every rank the same address, port and world size. Choose a free port once, before they start."
    else:
        if len(parties[0].waiters) < len(parties[-1].waiters):
            culprits = [rank for party in parties[:-1] for rank in party.ranks]
        elif len(meetings) == 1:
            culprits = [rank for party in parties if party is not meetings[0] for rank in party.ranks]
        others = [party for party in parties if party is not meetings[-1]][-1]
        summary = f"{words.sentence(words.verb(meetings[-1].ranks, 'waits', 'wait'))} in {op} for "
        summary += f"{name_ranks(others.ranks)}, which went to {words.a(others.op)}"
        summary += " with other members." if others.op == op else " instead."
        evidence += _groups_asked_for(meetings)
        step = SAME_GROUPS if op == "new_group" else "Every rank must call init_process_group before any goes on."
    meeting = next((m for m in meetings if set(m.ranks) & set(culprits)), meetings[0])
    at = words.place_of(meeting.position.call.stack)
    stuck = next((w for party in parties for w in party.waiters if w.rank in culprits), meeting.waiters[0])
    return Finding(
        "rendezvous", "likely", summary, tuple(sorted(culprits)), words.waiting_ranks(bottom.waiters, culprits),
        at, words.place_of(stuck.stack), tuple(evidence), (step,), words.excerpt(job, at),
    )  # fmt: skip


def _groups_asked_for(meetings: list[Operation]) -> list[str]:
    asked = ((meeting.ranks, meeting.waiters[0].process) for meeting in meetings[: words.MAX_GROUPS])
    return [
        f"New group {len(process.rendezvous.groups)} of {name_ranks(ranks)} is for "
        f"{name_ranks(parse_ranks(process.rendezvous.groups[-1]))}."
        for ranks, process in asked
        if process and process.rendezvous and process.rendezvous.groups
    ]


def settings_that_differ(job: Job) -> tuple[list[int], list[str]]:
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
    lines = [
        f"{words.sentence(name_ranks(ranks))}: world size {size}{f', at {address}' if address else ''}."
        for (size, address), ranks in sides[: words.MAX_GROUPS]
    ]
    return [rank for _, ranks in sides[1:] for rank in ranks] if len(sides[0][1]) > len(sides[1][1]) else [], lines
