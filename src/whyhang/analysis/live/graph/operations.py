"""The edges that collectives, transfers and rendezvous add to the wait graph."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Protocol

import networkx

from whyhang.analysis.live.graph.nodes import Node, Operation
from whyhang.analysis.live.states import ROOTED, JobView, signature
from whyhang.analysis.live.states.collectives import can_pair, may_yet_pair
from whyhang.analysis.live.states.time_outs import short_time_out_s
from whyhang.knowledge.stacks import in_backward, own_code, own_frame
from whyhang.model import Pending, Position
from whyhang.model.process import SETTLED_S
from whyhang.model.states import GPU_WAIT, RENDEZVOUS, TRANSFERS


class Issuer(Protocol):
    def __call__(self, rank: int, group: str | None, like: Node | None = None) -> Node:
        """The node that would issue a rank's next operation on a group."""


def link_operations(job: JobView, waiters: Iterable[Node], issuer: Issuer) -> list[Node]:
    """Gather the waiters of each operation under one node, which waits for the members that are not there."""
    nodes: dict[Hashable, Node] = {}
    for waiter in sorted(waiters, key=lambda node: not (node.position and node.position.pending)):
        assert waiter.position
        key = _key(waiter, waiter.position)
        node = nodes.get(key) or _recorded_twin(job, waiter, waiter.position, nodes)
        if node is None:
            node = nodes[key] = Node("operation", operation=Operation(waiter.position))
        assert node.operation
        node.operation.waiters.append(waiter)
        waiter.targets = waiter.leads = [node]
        waiter.certain = _settled(job, waiter)
    for node in nodes.values():
        assert node.operation
        absent = _absent(job, node.operation, issuer)
        node.targets = node.leads = [issuer(rank, node.operation.group, node.operation.waiters[0]) for rank in absent]
        node.certain = _is_certain(job, node.operation, node.targets)
    _look_past_cycles(job, list(nodes.values()), issuer)
    return list(nodes.values())


def _look_past_cycles(job: JobView, operations: list[Node], issuer: Issuer) -> None:
    """A device runs each group on a stream of its own, so the oldest operation need not be what holds a rank back.

    Where the oldest ones form a cycle, its members also wait for any rank at rest that their later operations lack.
    """
    graph: networkx.DiGraph[Node] = networkx.DiGraph()
    for node in operations:
        if node.operation and node.operation.position.on_device:
            graph.add_edges_from((node, t.targets[0]) for t in node.targets if t.kind == "collective")
    for cycle in networkx.strongly_connected_components(graph):
        members = {node: node.operation for node in cycle if node.operation}
        if len(members) < 2 or any(operation.rivals for operation in members.values()):
            continue
        # A rank that nobody saw is a better guess than the cycle only if a transfer may have been posted early.
        unseen_too = any(operation.op in TRANSFERS for operation in members.values())
        lacking: dict[tuple[str, int | None, int | None], list[Node]] = {}
        for node, operation in members.items():
            histories = (waiter.process.history for waiter in operation.waiters if waiter.process)
            later = {(p.group, p.seq, p.peer): None for history in histories if history for p in history.pending}
            for key in later.keys() - lacking.keys():
                lacking[key] = [issuer(rank, key[0]) for rank in _yet_to_issue(job, *key)]
            others = (other for key in later for other in lacking[key] if other.position is None)
            resting = (other for other in others if unseen_too or other.kind != "unseen")
            node.targets = node.leads = list(dict.fromkeys((*node.targets, *resting)))


def _yet_to_issue(job: JobView, group: str, seq: int | None, peer: int | None) -> list[int]:
    if seq is None:
        return [] if peer is None else [peer]
    views = job.frontier.views(group)
    return [rank for rank in job.members(group) if rank not in views or (views[rank].log.issued or 0) < seq]


def _key(waiter: Node, position: Position) -> Hashable:
    call, pending = position.call, position.pending
    if call.op in TRANSFERS or (pending and pending.seq is None):
        return id(waiter)
    if pending:
        return pending.group, pending.seq, signature(call)
    if call.op in RENDEZVOUS:
        rendezvous = waiter.process.rendezvous if waiter.process else None
        return call.op, rendezvous and call.op == "new_group" and rendezvous.groups
    return call.op, own_code(call.stack)


def _recorded_twin(job: JobView, waiter: Node, position: Position, nodes: dict[Hashable, Node]) -> Node | None:
    """A rank known only by its stack may well be in the operation that the others have on record."""
    if position.pending or position.call.op in TRANSFERS or position.call.op in RENDEZVOUS:
        return None
    for node in nodes.values():
        operation = node.operation
        if operation and operation.group is not None and waiter.rank in job.members(operation.group):
            there, view = operation.position.call, job.frontier.views(operation.group).get(waiter.rank)
            if position.call.op == GPU_WAIT and view and (view.log.issued or 0) < (operation.seq or 0):
                continue
            backward = position.call.op == "backward" and (there.in_backward or in_backward(there.stack))
            if backward or position.call.op in (there.op, "wait", GPU_WAIT):
                return node
    return None


def _settled(job: JobView, waiter: Node) -> bool:
    position = waiter.position
    if position is None or position.pending is None or position.merely_open:
        return False
    if not job.evidence_source.live:
        return True
    activity = waiter.thread.activity if waiter.thread else None
    is_still = activity is not None and activity.still_for_s >= SETTLED_S
    return is_still or (position.pending.age_s or 0) >= 3 * SETTLED_S


def _absent(job: JobView, operation: Operation, issuer: Issuer) -> list[int]:
    position, present = operation.position, set(operation.ranks)
    if operation.op in TRANSFERS:
        return _absent_peers(job, operation, issuer)
    if operation.group is None:
        return [rank for rank in range(job.world_size) if rank not in present]
    absent, views = [], job.frontier.views(operation.group)
    own_view, doubtful = views.get(min(present, default=-1)), []
    for rank in job.members(operation.group):
        if rank in present:
            continue
        view = views.get(rank)
        if view is None or operation.seq is None or (view.log.issued or 0) < operation.seq:
            absent.append(rank)
            continue
        theirs = view.call(operation.seq)
        if theirs and not can_pair(theirs, position.call):
            if own_view and may_yet_pair(own_view, view, operation.seq):
                doubtful.append(rank)
            else:
                operation.rivals.append(rank)
                absent.append(rank)
        elif (view.log.completed or 0) >= operation.seq:
            operation.finished_by.append(rank)
        elif (
            (position.on_device and not position.presumed)
            or job.ranks[rank].state in ("stopped", "exited")
            or _is_silent(job, rank)
        ):
            absent.append(rank)  # It has issued the operation, but is not running it.
    if doubtful and (operation.rivals or not absent):  # No latecomer explains the wait.
        operation.may_pair = not operation.rivals
        operation.rivals = sorted([*operation.rivals, *doubtful])
        absent = sorted([*absent, *doubtful])
    # Whoever finished an operation that needs everyone has shown that everyone was there.
    overtaken = operation.finished_by and position.on_device and operation.op not in ROOTED
    if overtaken and not operation.rivals:
        return []
    lacking = [rank for rank in absent if not _may_have_done_its_part(job, operation, rank)]
    return lacking or absent


def _may_have_done_its_part(job: JobView, operation: Operation, rank: int) -> bool:
    """It can finish this operation alone, and has left with no error and no record."""
    process = job.ranks.get(rank)
    if process is None or process.state != "exited" or process.status or process.fatal_error:
        return False
    return operation.op in ROOTED and rank not in job.frontier.views(operation.group or "")


def _is_silent(job: JobView, rank: int) -> bool:
    return job.ranks[rank].host in job.silent_hosts


def _absent_peers(job: JobView, operation: Operation, issuer: Issuer) -> list[int]:
    waiter = operation.waiters[0]
    transfers = _open_transfers(waiter)
    if any(peer is None for _, peer in transfers):
        operation.needs_all = False
        return [rank for rank in range(job.world_size) if rank != waiter.rank]
    halves = ((peer, "recv" if op == "send" else "send") for op, peer in transfers if peer is not None)
    return [peer for peer, op in halves if (op, waiter.rank) not in _open_transfers(issuer(peer, operation.group))]


def _open_transfers(node: Node) -> list[tuple[str, int | None]]:
    """On a device, a batch of sends and receives runs as one."""
    position = node.position
    if position is None or position.call.op not in TRANSFERS:
        return []
    history = node.process.history if node.process else None
    if not (position.on_device and position.pending and history and position.pending in history.pending):
        return [(position.call.op, position.peer)]
    later: Iterable[Pending] = history.pending[history.pending.index(position.pending) :]
    batch = itertools.takewhile(lambda p: p.call.op in TRANSFERS and _same_batch(p, position), later)
    return [(pending.call.op, pending.peer) for pending in batch]


def _same_batch(pending: Pending, head: Position) -> bool:
    return own_frame(pending.call.stack) == own_frame(head.call.stack)


def _is_certain(job: JobView, operation: Operation, targets: list[Node]) -> bool:
    if operation.group is None or not targets:
        return False
    if operation.rivals:
        return operation.needs_all and not operation.may_pair
    if any(target.kind == "exited" for target in targets):
        return operation.needs_all and (operation.position.on_device or not job.has_orphaned_workers)
    if job.evidence_source.live and any(short_time_out_s(job, waiter) for waiter in operation.waiters):
        return False
    # A host that only seems to wait on its device may yet issue what is missing.
    return not operation.position.presumed and not any(_may_yet_issue(target, operation) for target in targets)


def _may_yet_issue(target: Node, operation: Operation) -> bool:
    process = target.process
    if process is None:
        return False
    if target.position and target.position.on_device:
        return True
    log = process.history.group(operation.group or "") if process.history else None
    # Where its count is unknown, what it waits in may be this very operation.
    return target.position is not None and operation.seq is not None and (log is None or log.issued is None)
