"""Root causes that only the records of collectives show: a rank that fell behind or fell idle, or nobody at all."""

import math
from collections.abc import Sequence

from whyhang.analysis.live.causes.candidates import MAX_OPERATION_NAMES, Candidate, call_site, history_of, waiting
from whyhang.analysis.live.causes.habits import has_a_new_size
from whyhang.analysis.live.causes.own_gpu import explain_late_kernels
from whyhang.analysis.live.graph import Node, Operation, RootCause
from whyhang.analysis.live.states import ROOTED, JobView, ranks_of
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Call, Fact
from whyhang.model.states import GPU_WAIT, TRANSFERS

_MAX_DESCRIBED = 2
"""How many operations or idle ranks get a line of evidence each."""
_MAX_CHECKS = 3
"""How many failed checks of the machines are shown beside a fault of the network or a GPU."""


def explain_arrived(job: JobView, root_cause: RootCause, operations: Sequence[Operation]) -> Candidate:
    """Return the candidate for operations that each have all of their members, and yet do not finish."""
    first = operations[0]
    waiters = [waiter for operation in operations for waiter in operation.waiters]
    if first.position.on_device:
        if first.finished_by and first.op not in ROOTED:
            return _finished_elsewhere(job, root_cause, operations=operations, behind=waiters)
        if ends := _unequal_transfer(waiters):
            sender, receiver = ends
            return _wrong_size(root_cause, sender, receiver)

    stuck_at = call_site(waiters[0])
    evidence = [*waiting(root_cause.waiters), Fact("gpus", states=waiters)]
    call = first.position.call
    all_wait = Fact("all_wait", call=None if first.op == GPU_WAIT else call)
    if first.group is None:
        return Candidate("unknown", [all_wait, *evidence, Fact("get_inside")], stuck_at=stuck_at, basis="inferred")
    evidence += _failed_checks(job)
    if first.position.presumed:
        return Candidate("transport", [all_wait, *evidence], stuck_at=stuck_at, basis="inferred")

    is_transfer = first.op in TRANSFERS
    are_only_some = is_transfer or len(waiters) < len(ranks_of(root_cause.waiters))
    named = ranks_of(waiters) if are_only_some else ()
    if is_transfer and all(_may_precede_its_other_half(waiter, first.op) for waiter in waiters):
        facts = [Fact("order_unknown", named, call=call), *evidence]
        return Candidate("unknown", facts, stuck_at=stuck_at, basis="inferred")

    running = [waiter for waiter in waiters if _has_begun(waiter)]
    late = [waiter for waiter in waiters if _has_begun(waiter) is False]
    if late and running:
        return explain_late_kernels(job, root_cause, late=late, running=running)
    if len(late) == len(waiters):
        facts = [Fact("none_began", call=call), *evidence, Fact("find_the_kernel", states=waiters)]
        return Candidate("unknown", facts, stuck_at=stuck_at, basis="inferred")

    if first.op in ROOTED:
        evidence.append(Fact("rooted", call=call))
    evidence.append(Fact("links"))
    if len(running) == len(waiters):
        summary = Fact("both_posted" if is_transfer else "all_entered", named, call=call)
        return Candidate("transport", [summary, *evidence], stuck_at=stuck_at)
    summary = Fact("transfer_or_kernel" if is_transfer else "link_or_kernel", named, call=call)
    return Candidate("transport", [summary, *evidence], stuck_at=stuck_at, basis="inferred")


def _may_precede_its_other_half(waiter: Node, op: str) -> bool:
    """Whether a transfer has no stack. Then a batch of a send and a recv looks like one queued behind the other."""
    position = waiter.position
    return position is not None and position.call.op == op and not position.call.stack


def _has_begun(waiter: Node) -> bool | None:
    """Whether the operation is running. A host only queues it for a GPU, behind whatever that has yet to do."""
    position = waiter.position
    assert position
    if not position.on_device:
        return True
    return position.pending.started if position.pending else None


def _failed_checks(job: JobView) -> list[Fact]:
    """Return one fact for each kind of check that failed on any machine."""
    facts = {}
    for machine in job.evidence.machines:
        for check in machine.checks:
            if check.status in ("problem", "warning"):
                facts[check.id] = Fact("check", check=check)
    return list(facts.values())[:_MAX_CHECKS]


def _call_of(waiter: Node) -> Call:
    assert waiter.position
    return waiter.position.call


def _unequal_transfer(waiters: list[Node]) -> tuple[Node, Node] | None:
    """Return a sender and its receiver whose tensors differ in size or type."""
    ends = {(node.position.call.op, node.rank, node.position.peer): node for node in waiters if node.position}
    for (op, rank, peer), sender in ends.items():
        receiver = ends.get(("recv", peer, rank))
        if op == "send" and receiver and _differ_in_size(_call_of(sender), _call_of(receiver)):
            return sender, receiver
    return None


def _differ_in_size(one: Call, other: Call) -> bool:
    if one.shape is None or other.shape is None:
        return False
    return math.prod(one.shape) != math.prod(other.shape) or one.dtype != other.dtype


def _wrong_size(root_cause: RootCause, sender: Node, receiver: Node) -> Candidate:
    """Accuse the end of a transfer whose size has changed, if only one has."""
    summary = Fact("unequal_transfer", parts=[in_transfer(sender, "is_in"), in_transfer(receiver, "is_in")])
    facts = [summary, *waiting(root_cause.waiters)]
    changed = [end for end in (sender, receiver) if has_a_new_size(history_of(end), _call_of(end))]
    if len(changed) != 1:
        at = call_site(sender)
        return Candidate("collective_mismatch", facts, went_wrong_at=at, stuck_at=at)
    at = call_site(changed[0])
    suspects = ranks_of(changed)
    return Candidate(
        "collective_mismatch", facts, suspects, went_wrong_at=at, stuck_at=at, rule="transfer_changed_size"
    )


def in_transfer(node: Node, kind: str) -> Fact:
    """Return a fact of this `kind` that has a thread's rank, its call and, for a transfer, its peer."""
    assert node.position
    peer = node.position.peer
    return Fact(kind, ranks_of([node]), () if peer is None else [peer], call=node.position.call)


def _finished_elsewhere(
    job: JobView, root_cause: RootCause, *, operations: Sequence[Operation], behind: list[Node]
) -> Candidate:
    """Explain collectives that some members have finished, so that every member's kernel must have run."""
    ranks = ranks_of(behind)
    stuck_at = call_site(behind[0])
    evidence = [_finished_by(operation) for operation in operations[:_MAX_DESCRIBED]]
    evidence += waiting([waiter for waiter in root_cause.waiters if waiter.rank not in ranks])
    evidence.append(Fact("gpus", states=behind))
    evidence += _failed_checks(job)

    most_are_behind = all(len(operation.waiters) > len(operation.finished_by) + 1 for operation in operations)
    if most_are_behind:
        facts = [Fact("finished_on_some", call=operations[0].position.call), *evidence, Fact("links")]
        return Candidate("transport", facts, stuck_at=stuck_at, basis="inferred")

    ops = list(dict.fromkeys(operation.op for operation in operations))
    are_surely_few = any(_half_have_finished(job, operation) for operation in operations)
    return Candidate(
        cause="gpu_fault",
        facts=[Fact("overtaken", ranks, states=behind, names=ops[:MAX_OPERATION_NAMES]), *evidence],
        suspects=ranks,
        stuck_at=stuck_at,
        basis="observed" if are_surely_few else "inferred",
        rule="peers_finished_the_call",
    )


def _finished_by(operation: Operation) -> Fact:
    return Fact(
        "finished_by",
        ranks=operation.finished_by,
        others=operation.ranks,
        call=operation.position.call,
        group=operation.group,
        number=operation.seq,
    )


def _half_have_finished(job: JobView, operation: Operation) -> bool:
    """Whether half of the group, rounded down, has finished it, even if no member that we cannot see has."""
    return len(operation.finished_by) >= len(job.members(operation.group or "")) // 2


def explain_idle(job: JobView, root_cause: RootCause) -> Candidate:
    """Return the candidate for ranks that have no stack, and whose records hold nothing unfinished."""
    ranks = ranks_of(root_cause.nodes)
    missed = _operations_missed(job, root_cause)
    call = missed[0].position.call if missed else None
    facts = [Fact("never_answered" if call and call.op in TRANSFERS else "never_issued", ranks, call=call)]
    for node in sorted(root_cause.nodes, key=lambda node: node.rank or 0)[:_MAX_DESCRIBED]:
        facts += _last_issued(node, missed)
    facts += waiting(root_cause.waiters)
    stuck_at = call_site(missed[0].waiters[0]) if missed else None
    return Candidate("rank_stuck", facts, ranks, stuck_at=stuck_at, rule="never_issued_the_call")


def _operations_missed(job: JobView, root_cause: RootCause) -> list[Operation]:
    """Return the operations that wait for the idle ranks: collectives before transfers, and small groups first."""

    def order(operation: Operation) -> tuple[bool, int]:
        is_transfer = operation.op in TRANSFERS
        group_size = len(job.members(operation.group or ""))
        return is_transfer, group_size

    idle = set(root_cause.nodes)
    awaited = dict.fromkeys(waiter.targets[0] for waiter in root_cause.waiters)
    missed = [node.operation for node in awaited if node.operation and not idle.isdisjoint(node.targets)]
    return sorted(missed, key=order)


def _last_issued(node: Node, missed: list[Operation]) -> list[Fact]:
    """Return the fact of what an idle rank last issued, in the first group that misses it and that it has a log of."""
    history = history_of(node)
    if history is None:
        return []
    logs = (history.group(operation.group or "") for operation in missed if operation.seq)
    log = next((log for log in logs if log), None)
    if log is None or not log.issued:
        return []
    last = history.call_at(log, log.issued)
    stack = last.stack if last and own_frame(last.stack) else ()
    return [Fact("last_issued", ranks_of([node]), call=last, group=log.name, number=log.issued, stack=stack)]
