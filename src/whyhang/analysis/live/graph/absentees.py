"""Which ranks an operation is still waiting for."""

from typing import NamedTuple

from whyhang.analysis.live.graph.issuers import Issuers
from whyhang.analysis.live.graph.nodes import Node, Operation
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.frontier import ROOTED
from whyhang.analysis.live.states.pairing import can_pair, may_yet_pair
from whyhang.knowledge.stacks import own_frame
from whyhang.model.states import OTHER_HALF, TRANSFERS


class _Transfer(NamedTuple):
    """One rank's half of a send and receive."""

    op: str
    peer: int | None


def absent_ranks(job: JobView, operation: Operation, issuers: Issuers) -> list[int]:
    """Return the ranks that an operation lacks, and fill in its `rivals`, `may_pair`, `finished_by` and `needs_all`."""
    if operation.op in TRANSFERS:
        return _absent_peers(job, operation, issuers)
    if operation.group is None:
        present = set(operation.ranks)
        return [rank for rank in range(job.world_size) if rank not in present]
    absent = _absent_members(job, operation, operation.group)
    # Whoever finished an operation that needs everyone has shown that everyone was there.
    is_overtaken = bool(operation.finished_by) and operation.position.on_device and operation.op not in ROOTED
    if is_overtaken and not operation.rivals:
        return []
    lacking = [rank for rank in absent if not _may_have_done_its_part(job, operation, rank)]
    return lacking or absent


def _absent_members(job: JobView, operation: Operation, group: str) -> list[int]:
    """Return the members that are not running a collective, by their records of its group."""
    present = set(operation.ranks)
    records = job.frontier.records(group)
    own_record = records.get(min(present)) if present else None
    seq = operation.seq
    absent = []
    doubtful = []  # Their call differs from this one, yet the backend may pair the two.
    for rank in job.members(group):
        if rank in present:
            continue
        record = records.get(rank)
        if record is None or seq is None or record.issued < seq:
            absent.append(rank)
            continue
        theirs = record.call(seq)
        if theirs and not can_pair(theirs, operation.position.call):
            if own_record and may_yet_pair(own_record, record, seq):
                doubtful.append(rank)
            else:
                operation.rivals.append(rank)
                absent.append(rank)
        elif record.completed >= seq:
            operation.finished_by.append(rank)
        elif _has_issued_but_is_not_running(job, operation, rank):
            absent.append(rank)
    latecomers_explain_it = bool(absent) and not operation.rivals
    if doubtful and not latecomers_explain_it:
        operation.may_pair = not operation.rivals
        operation.rivals = sorted([*operation.rivals, *doubtful])
        absent = sorted([*absent, *doubtful])
    return absent


def _has_issued_but_is_not_running(job: JobView, operation: Operation, rank: int) -> bool:
    """Whether a member that has issued a collective, and does not wait in it, holds it up all the same."""
    if operation.position.on_device and not operation.position.presumed:
        return True
    process = job.ranks[rank]
    return process.state in ("stopped", "exited") or process.host in job.silent_hosts


def _may_have_done_its_part(job: JobView, operation: Operation, rank: int) -> bool:
    """Whether a member can finish this operation alone, and has left with no error and no record."""
    process = job.ranks.get(rank)
    if process is None or process.state != "exited" or process.status or process.fatal_error:
        return False
    return operation.op in ROOTED and rank not in job.frontier.records(operation.group or "")


def _absent_peers(job: JobView, operation: Operation, issuers: Issuers) -> list[int]:
    """Return the peers that have not posted their half of a transfer. If a peer is not known, any rank may be it."""
    waiter = operation.waiters[0]
    transfers = _open_transfers(waiter)
    if any(transfer.peer is None for transfer in transfers):
        operation.needs_all = False
        return [rank for rank in range(job.world_size) if rank != waiter.rank]
    absent = []
    for transfer in transfers:
        assert transfer.peer is not None
        other_half = _Transfer(op=OTHER_HALF[transfer.op], peer=waiter.rank)
        if other_half not in _open_transfers(issuers.of(transfer.peer, operation.group)):
            absent.append(transfer.peer)
    return absent


def _open_transfers(node: Node) -> list[_Transfer]:
    """Return the transfers that a thread waits in. On a device, a batch that one line has posted runs as one."""
    position = node.position
    if position is None or position.call.op not in TRANSFERS:
        return []
    queue = node.process.pending if node.process else ()
    if not position.on_device or position.pending is None or position.pending not in queue:
        return [_Transfer(position.call.op, position.peer)]
    line = own_frame(position.call.stack)
    batch = []
    for pending in queue[queue.index(position.pending) :]:
        if pending.call.op not in TRANSFERS or own_frame(pending.call.stack) != line:
            break
        batch.append(_Transfer(pending.call.op, pending.peer))
    return batch
