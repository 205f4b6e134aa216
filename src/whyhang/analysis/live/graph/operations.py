"""The edges that collectives, transfers and rendezvous add to the wait graph."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import networkx

from whyhang.analysis.live.graph.absentees import absent_ranks
from whyhang.analysis.live.graph.issuers import Issuers
from whyhang.analysis.live.graph.nodes import Node, Operation
from whyhang.analysis.live.graph.proofs import has_unawaited_operations
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.pairing import signature
from whyhang.analysis.live.states.time_outs import short_time_out_s
from whyhang.knowledge.library_collectives import library_operation_in
from whyhang.knowledge.stacks import in_backward, own_code
from whyhang.model import Kind, Position
from whyhang.model.process import SETTLED_S
from whyhang.model.states import BACKWARD, GPU_WAIT, HANDLE_WAIT, NEW_GROUP, RENDEZVOUS, TRANSFERS

_SETTLED_AGE_S = 3 * SETTLED_S
"""An operation that has been unfinished for this long has settled, even if its thread was not seen to stand still."""


class _QueuedOperation(NamedTuple):
    """What tells one unfinished operation from another, across ranks."""

    group: str
    seq: int | None
    peer: int | None


def link_operations(around: Surroundings, waiters: Iterable[Node], issuers: Issuers) -> list[Node]:
    """Gather the waiters of each operation under one node, which waits for the members that are not there."""
    job = around.job
    nodes = _gather(job, waiters)
    for node in nodes:
        operation = node.operation
        assert operation
        absent = absent_ranks(job, operation, issuers)
        node.point_at([issuers.of(rank, operation.group, like=operation.waiters[0]) for rank in absent])
        if operation.group is None:  # An engine's worker that rests may be no member, but of another stage.
            node.leads = [target for target in node.targets if target.kind is not Kind.AT_REST] or node.targets
        node.certain = _is_certain(job, operation, node.targets)
    _link_past_cycles(job, nodes, issuers)
    for node in nodes:
        if job.evidence_source.live and node.operation and not node.operation.rivals:
            _allow_for_other_threads(around, node)
    return nodes


def _gather(job: JobView, waiters: Iterable[Node]) -> list[Node]:
    """Return a node for each operation, and link its waiters to it."""
    nodes: dict[Hashable, Node] = {}
    # Waiters with a record come first, so that those known only by their stack can join them.
    for waiter in sorted(waiters, key=_lacks_a_record):
        assert waiter.position
        key = _key(waiter, waiter.position)
        node = nodes.get(key) or _recorded_match(job, waiter, nodes.values())
        if node is None:
            node = Node(Kind.OPERATION, operation=Operation(waiter.position))
            nodes[key] = node
        assert node.operation
        node.operation.waiters.append(waiter)
        waiter.point_at([node])
        waiter.certain = _has_settled(job, waiter)
    return list(nodes.values())


def _lacks_a_record(waiter: Node) -> bool:
    return waiter.position is None or waiter.position.pending is None


def _key(waiter: Node, position: Position) -> Hashable:
    """Return a key that is equal for the waiters of one operation."""
    call = position.call
    pending = position.pending
    if call.op in TRANSFERS or (pending and pending.seq is None):
        return id(waiter)
    if pending:
        return pending.group, pending.seq, signature(call)
    if call.op not in RENDEZVOUS:
        return call.op, own_code(call.stack)
    rendezvous = waiter.process.rendezvous if waiter.process else None
    if rendezvous is None:
        return call.op
    groups_so_far = rendezvous.groups if call.op == NEW_GROUP else ()
    return call.op, groups_so_far


def _recorded_match(job: JobView, waiter: Node, nodes: Iterable[Node]) -> Node | None:
    """Return the operation that others have on record, and that a rank known only by its stack may well be in."""
    assert waiter.position
    op = waiter.position.call.op
    if waiter.position.pending or op in TRANSFERS or op in RENDEZVOUS:
        return None
    for node in nodes:
        if node.operation and _may_be_in(job, waiter, node.operation):
            return node
    return None


def _may_be_in(job: JobView, waiter: Node, operation: Operation) -> bool:
    assert waiter.position
    if operation.group is None or waiter.rank not in job.members(operation.group):
        return False
    op = waiter.position.call.op
    recorded = operation.position.call
    if op == GPU_WAIT:
        record = job.frontier.records(operation.group).get(waiter.rank)
        return record is None or record.issued >= (operation.seq or 0)
    if library_operation_in(waiter.position.call.stack) and not library_operation_in(recorded.stack):
        return False  # A library's own call pairs with none of torch's.
    if op == BACKWARD and (recorded.in_backward or in_backward(recorded.stack)):
        return True
    return op in (recorded.op, HANDLE_WAIT)


def _has_settled(job: JobView, waiter: Node) -> bool:
    """Whether a thread is known to wait in its operation, and was not just caught passing through it."""
    position = waiter.position
    if position is None or position.pending is None or position.merely_open:
        return False
    if not job.evidence_source.live:
        return True
    activity = waiter.thread.activity if waiter.thread else None
    is_still = activity is not None and activity.still_for_s >= SETTLED_S
    return is_still or (position.pending.age_s or 0) >= _SETTLED_AGE_S


def _is_certain(job: JobView, operation: Operation, targets: list[Node]) -> bool:
    """Whether an operation can end only through its targets."""
    if operation.group is None or not targets:
        return False
    if operation.rivals:
        return operation.needs_all and not operation.may_pair
    if any(target.kind is Kind.EXITED for target in targets):
        return operation.needs_all and (operation.position.on_device or not job.has_orphaned_workers)
    if job.evidence_source.live and any(short_time_out_s(job, waiter) for waiter in operation.waiters):
        return False
    return not operation.position.presumed and not any(_may_yet_issue(target, operation) for target in targets)


def _may_yet_issue(target: Node, operation: Operation) -> bool:
    """Whether an absent member that seems to wait in another operation may supply this one all the same."""
    process = target.process
    if process is None or target.position is None:
        return False
    if target.position.on_device:  # Its host only seems to wait.
        return True
    log = process.history.group(operation.group or "") if process.history else None
    # Where its count is unknown, what it waits in may be this very operation.
    return operation.seq is not None and (log is None or log.issued is None)


def _allow_for_other_threads(around: Surroundings, node: Node) -> None:
    """Allow that, while an absent member waits in another operation, something else in its process issues this one."""
    node.possible_issuers = [
        around.process_node(target.process) if target.position else target for target in node.targets
    ]
    in_other_operations = [target for target in node.targets if target.position]
    may_get_a_callback = any(has_unawaited_operations(around.threads(target.process)) for target in in_other_operations)
    if may_get_a_callback and not any(target.kind is Kind.EXITED for target in node.targets):
        node.certain = False


def _link_past_cycles(job: JobView, nodes: list[Node], issuers: Issuers) -> None:
    """Link the operations in a cycle on devices to any rank at rest that their waiters' later operations lack.

    A device runs each group on a stream of its own, so the oldest operation need not be what holds a rank back.
    """
    graph: networkx.DiGraph[Node] = networkx.DiGraph()
    for node in nodes:
        if node.operation and node.operation.position.on_device:
            graph.add_edges_from((node, target.targets[0]) for target in node.targets if target.kind is Kind.COLLECTIVE)
    for cycle in networkx.strongly_connected_components(graph):
        members = {node: node.operation for node in cycle if node.operation}
        if len(members) > 1 and not any(operation.rivals for operation in members.values()):
            _link_past_cycle(job, members, issuers)


def _link_past_cycle(job: JobView, members: dict[Node, Operation], issuers: Issuers) -> None:
    # A rank that nobody saw is a better guess than the cycle only if a transfer may have been posted early.
    includes_unseen = any(operation.op in TRANSFERS for operation in members.values())
    lacking: dict[_QueuedOperation, list[Node]] = {}
    for node, operation in members.items():
        targets = list(node.targets)
        for queued in _queued_by_waiters(operation):
            if queued not in lacking:
                lacking[queued] = [issuers.of(rank, queued.group) for rank in _yet_to_issue(job, queued)]
            for other in lacking[queued]:
                if other.position is None and (includes_unseen or other.kind is not Kind.UNSEEN):
                    targets.append(other)
        node.point_at(list(dict.fromkeys(targets)))


def _queued_by_waiters(operation: Operation) -> list[_QueuedOperation]:
    """Return every unfinished operation of the ranks that wait in one, each once."""
    processes = [waiter.process for waiter in operation.waiters if waiter.process]
    keys = ((pending.group, pending.seq, pending.peer) for process in processes for pending in process.pending)
    return [_QueuedOperation(*key) for key in dict.fromkeys(keys)]


def _yet_to_issue(job: JobView, queued: _QueuedOperation) -> list[int]:
    if queued.seq is None:
        return [] if queued.peer is None else [queued.peer]
    records = job.frontier.records(queued.group)
    return [rank for rank in job.members(queued.group) if rank not in records or records[rank].issued < queued.seq]
