"""Bottoms that only the records of collectives show: a rank that fell behind or fell idle, or nobody at all."""

import math
from collections.abc import Sequence

from whyhang.analysis.live.causes.candidates import Candidate, call_site, waiting
from whyhang.analysis.live.causes.habits import is_new
from whyhang.analysis.live.causes.own_gpu import explain_late_kernels
from whyhang.analysis.live.graph import Node, Operation, RootCause
from whyhang.analysis.live.states import ROOTED, JobView, ranks_of
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Fact
from whyhang.model.states import GPU_WAIT, TRANSFERS

_MAX_DESCRIBED = 2


def explain_arrived(job: JobView, root_cause: RootCause, operations: Sequence[Operation]) -> Candidate:
    """Each of the operations has all of its members."""
    first = operations[0]
    position, waiters = first.position, [waiter for operation in operations for waiter in operation.waiters]
    if first.finished_by and position.on_device and first.op not in ROOTED:
        return _overtaken(job, root_cause, operations, waiters)
    if position.on_device and (pair := _unequal_transfer(waiters)):
        return _wrong_size(root_cause, *pair)
    at, call = call_site(waiters[0]), position.call
    facts = [*waiting(root_cause.waiters), Fact("gpus", states=waiters), *_checks(job) * (first.group is not None)]
    if first.group is None or position.presumed:
        facts.insert(0, Fact("all_wait", call=None if first.op == GPU_WAIT else call))
        facts += [Fact("get_inside")] * (first.group is None)
        return Candidate("unknown" if first.group is None else "transport", facts, stuck_at=at, basis="inferred")
    some = ranks_of(waiters) if first.op in TRANSFERS or len(waiters) < len(ranks_of(root_cause.waiters)) else ()
    if first.op in TRANSFERS and all(_may_precede_its_other_half(waiter, first.op) for waiter in waiters):
        return Candidate("unknown", [Fact("order_unknown", some, call=call), *facts], stuck_at=at, basis="inferred")
    running = [waiter for waiter in waiters if _has_begun(waiter)]
    late = [waiter for waiter in waiters if _has_begun(waiter) is False]
    if late and running:
        return explain_late_kernels(job, root_cause, late, running)
    if len(late) == len(waiters):
        facts = [Fact("none_began", call=call), *facts, Fact("find_the_kernel", states=waiters)]
        return Candidate("unknown", facts, stuck_at=at, basis="inferred")
    if first.op in ROOTED:
        facts.append(Fact("rooted", call=call))
    facts.append(Fact("links"))
    if len(running) == len(waiters):
        summary = Fact("both_posted" if first.op in TRANSFERS else "all_entered", some, call=call)
        return Candidate("transport", [summary, *facts], stuck_at=at)
    summary = Fact("transfer_or_kernel" if first.op in TRANSFERS else "link_or_kernel", some, call=call)
    return Candidate("transport", [summary, *facts], stuck_at=at, basis="inferred")


def _may_precede_its_other_half(waiter: Node, op: str) -> bool:
    """Without stacks, a batch of a send and a recv looks like one that is queued behind the other."""
    position = waiter.position
    return position is not None and position.call.op == op and not position.call.stack


def _has_begun(waiter: Node) -> bool | None:
    """Whether the operation is running. A host only queues it for a GPU, behind whatever that has yet to do."""
    position = waiter.position
    assert position
    if not position.on_device:
        return True
    return position.pending.started if position.pending else None


def _checks(job: JobView) -> list[Fact]:
    checks = (c for machine in job.evidence.machines for c in machine.checks if c.status in ("problem", "warning"))
    return list({check.id: Fact("check", check=check) for check in checks}.values())[:3]


def _unequal_transfer(waiters: list[Node]) -> tuple[Node, Node] | None:
    ends = {(node.position.call.op, node.rank, node.position.peer): node for node in waiters if node.position}
    for (op, rank, peer), sender in ends.items():
        receiver = ends.get(("recv", peer, rank)) if op == "send" else None
        if receiver and receiver.position and sender.position:
            calls = sender.position.call, receiver.position.call
            sizes = {(math.prod(call.shape), call.dtype) for call in calls if call.shape is not None}
            if len(sizes) > 1:
                return sender, receiver
    return None


def _wrong_size(root_cause: RootCause, sender: Node, receiver: Node) -> Candidate:
    ends = {node: node.position for node in (sender, receiver) if node.position}
    changed = [node for node, end in ends.items() if node.process and is_new(node.process.history, end.call)]
    suspects = ranks_of(changed) if len(changed) == 1 else ()
    at = call_site(changed[0] if suspects else sender)
    fact = Fact("unequal_transfer", parts=[in_transfer(node, "is_in") for node in ends])
    return Candidate("collective_mismatch", [fact, *waiting(root_cause.waiters)], suspects, at, at)


def in_transfer(node: Node, kind: str) -> Fact:
    assert node.position
    peer = node.position.peer
    return Fact(kind, ranks_of([node]), () if peer is None else [peer], call=node.position.call)


def _overtaken(job: JobView, root_cause: RootCause, operations: Sequence[Operation], behind: list[Node]) -> Candidate:
    ranks, at = ranks_of(behind), call_site(behind[0])
    facts = [
        Fact("finished_by", one.finished_by, one.ranks, call=one.position.call, group=one.group, number=one.seq)
        for one in operations[:_MAX_DESCRIBED]
    ]
    facts += [
        *waiting([w for w in root_cause.waiters if w.rank not in ranks]),
        Fact("gpus", states=behind),
        *_checks(job),
    ]
    if all(len(operation.waiters) > len(operation.finished_by) + 1 for operation in operations):
        facts = [Fact("finished_on_some", call=operations[0].position.call), *facts, Fact("links")]
        return Candidate("transport", facts, stuck_at=at, basis="inferred")
    ops = list(dict.fromkeys(operation.op for operation in operations))[:2]
    # Even if no member that we cannot see has finished it.
    few = any(2 * len(one.finished_by) + 1 >= len(job.members(one.group or "")) for one in operations)
    facts.insert(0, Fact("overtaken", ranks, states=behind, names=ops))
    return Candidate("gpu_fault", facts, ranks, stuck_at=at, basis="observed" if few else "inferred")


def explain_idle(job: JobView, root_cause: RootCause) -> Candidate:
    """The nodes of `bottom` are ranks with no stack, whose records hold nothing unfinished."""
    ranks, idle = ranks_of(root_cause.nodes), set(root_cause.nodes)
    awaited = {waiter.targets[0]: None for waiter in root_cause.waiters}
    missed = [node.operation for node in awaited if node.operation and not idle.isdisjoint(node.targets)]
    missed.sort(key=lambda operation: (operation.op in TRANSFERS, len(job.members(operation.group or ""))))
    call = missed[0].position.call if missed else None
    facts = [Fact("never_answered" if call and call.op in TRANSFERS else "never_issued", ranks, call=call)]
    for node in sorted(root_cause.nodes, key=lambda node: node.rank or 0)[:_MAX_DESCRIBED]:
        history = node.process.history if node.process else None
        logs = (history.group(operation.group or "") for operation in missed if history and operation.seq)
        if history and (log := next(filter(None, logs), None)) and log.issued:
            last = history.call_at(log, log.issued)
            fact = Fact("last_issued", ranks_of([node]), call=last, group=log.name, number=log.issued)
            facts.append(fact._replace(stack=last.stack) if last and own_frame(last.stack) else fact)
    at = call_site(missed[0].waiters[0]) if missed else None
    return Candidate("rank_stuck", [*facts, *waiting(root_cause.waiters)], ranks, stuck_at=at)
