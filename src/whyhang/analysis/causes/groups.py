"""Bottoms made of operations: cycles between groups and transfers, rendezvous, and operations that everyone is in."""

import collections
from collections.abc import Sequence

from whyhang.analysis.alignment import site
from whyhang.analysis.causes import words
from whyhang.analysis.causes.branches import guard_of
from whyhang.analysis.causes.mismatch import explain_mismatch
from whyhang.analysis.devices import describe_gpus
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node, Operation
from whyhang.analysis.positions import GPU_WAIT, ROOTED, TRANSFERS, call_at
from whyhang.analysis.stacks import RENDEZVOUS
from whyhang.model.diagnosis import Finding
from whyhang.model.ranks import name_ranks, parse_ranks

SAME_GROUPS = "Every rank must call new_group for every group, in the same order, even for groups that it is not in."


def explain_operations(job: Job, bottom: Bottom) -> Finding:
    operations = [node.operation for node in bottom.operations if node.operation]
    if rendezvous := [operation for operation in operations if operation.op in RENDEZVOUS]:
        return _rendezvous(job, bottom, rendezvous, operations)
    if len(bottom.nodes) == 1:
        return _everyone_arrived(job, bottom, operations[0])
    if clashing := [operation for operation in operations if operation.rivals]:
        first = min(clashing, key=lambda operation: operation.seq or 0)
        rivals = [op for op in operations if op is first or not set(first.rivals).isdisjoint(op.ranks)]
        if len(rivals) > 1:
            return explain_mismatch(job, bottom, rivals)
    inferred = any(operation.group is None for operation in operations)
    if inferred and len(operations) > 1 and not any(operation.op in TRANSFERS for operation in operations):
        return explain_mismatch(job, bottom, operations)
    return _cycle(job, bottom, operations)


def _cycle(job: Job, bottom: Bottom, operations: list[Operation]) -> Finding:
    inside = [node for node in bottom.nodes if node.kind == "collective"]
    transfers = any(operation.op in TRANSFERS for operation in operations)
    culprits, skipped = words.ranks_of(inside), None
    if not transfers and (odd := _odd_one_out(job, inside, operations)):
        culprits, skipped = odd
    first = next((node for node in inside if node.rank in culprits), inside[0])
    links = [_link(job, node) for node in inside[: words.MAX_GROUPS]]
    step = "Make all ranks enter these groups' collectives in one order."
    if transfers:
        step = "Pair each send with a recv: let every other rank receive first, or use `batch_isend_irecv`."
    at, guard = None, None
    if skipped:
        guard = guard_of(job, words.stack_of(skipped.waiters[0]), words.stack_of(first))
        at = guard.frame if guard else words.place_of(words.stack_of(skipped.waiters[0]))
    return Finding(
        "collective_mismatch" if guard and not guard.about_rank else "group_cycle",
        "proven" if bottom.proven else "likely" if all(op.needs_all for op in operations) else "possible",
        f"{words.sentence(name_ranks(words.ranks_of(inside)))} wait for each other: {'; '.join(links)}"
        + ("; and so on." if len(inside) > len(links) else "."),
        culprits,
        words.waiting_ranks(bottom.waiters, culprits),
        at,
        words.place_of(words.stack_of(first)),
        tuple(words.describe_waiters(job, bottom.waiters)),
        (step,),
        words.excerpt(job, at or words.place_of(words.stack_of(first))),
    )


def _link(job: Job, node: Node) -> str:
    operation = node.targets[0].operation
    assert operation and node.position
    if operation.op in TRANSFERS or operation.group is None:
        return f"rank {node.rank} in {words.describe_call(node.position.call, node.position.peer)}"
    return f"rank {node.rank} in {operation.op} on {words.name_group(job, operation.group)}"


def _odd_one_out(
    job: Job, inside: list[Node], operations: list[Operation]
) -> tuple[tuple[int, ...], Operation | None] | None:
    """The culprits, and the operation that they passed over, if the rest of the job shows which order is meant."""
    usual = [operation for operation in operations if _others_made_it(job, operation)]
    if len(usual) == 1:
        return words.ranks_of(node for node in inside if node not in usual[0].waiters), usual[0]
    crowds = collections.Counter(site(op.position.call) for op in operations for _ in op.waiters).most_common()
    if len(crowds) == 2 and crowds[0][1] > crowds[1][1]:
        return words.ranks_of(n for n in inside if n.position and site(n.position.call) == crowds[1][0]), None
    return None


def _others_made_it(job: Job, operation: Operation) -> bool:
    """Whether a rank outside the group has finished the same call, at the same number, in a group of its own."""
    members = set(job.members(operation.group or ""))
    for rank, process in job.ranks.items():
        history = process.history
        if rank not in members and history and operation.seq and operation.position.call.stack:
            for log in history.groups:
                call = call_at(history, log, operation.seq) if (log.completed or 0) >= operation.seq else None
                if call and site(call) == site(operation.position.call):
                    return True
    return False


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


def _everyone_arrived(job: Job, bottom: Bottom, operation: Operation) -> Finding:
    position, waiters = operation.position, operation.waiters
    at = words.place_of(words.stack_of(waiters[0]))
    evidence = [*words.describe_waiters(job, bottom.waiters)]
    evidence += describe_gpus(job.evidence, (waiter.process for waiter in waiters if waiter.process))
    if operation.finished_by and position.on_device and operation.op not in ROOTED:
        summary = f"{words.sentence(name_ranks(operation.ranks))} never finished {words.a(operation.op)} that "
        summary += "the other members did: a failed GPU, or a failed watchdog."
        step = "Look for Xid lines in `dmesg` and for CUDA errors in the log on those nodes, and run without them."
        culprits = tuple(sorted(operation.ranks))
        waiting = words.waiting_ranks(bottom.waiters, culprits)
        return Finding("gpu_fault", "likely", summary, culprits, waiting, None, at, tuple(evidence), (step,))
    waiting = words.ranks_of(bottom.waiters)
    if operation.group is None or position.presumed:
        where = "on the same line, for their GPUs" if operation.op == GPU_WAIT else f"in the same {operation.op}"
        summary = f"All ranks wait {where}. Either the link between them is broken, or they got out of step earlier."
        steps = ("`whyhang doctor` tests the link.", "Start the job under `whyhang run`, which compares their calls.")
        cause = "transport" if position.presumed else "unknown"
        return Finding(cause, "possible", summary, (), waiting, None, at, tuple(evidence), steps[: 1 + (operation.group is None)])
    summary = f"Every member has entered the same {operation.op}, and nothing moves. No rank is to blame."
    steps = ("Run `whyhang doctor` on these nodes: it tests the links, and tries the known workarounds.",)
    if operation.op in TRANSFERS:
        steps = ("Check that the send and the recv have the same tag, group and size.", *steps)
    return Finding("transport", "likely", summary, (), waiting, None, at, tuple(evidence), steps, words.excerpt(job, at))
