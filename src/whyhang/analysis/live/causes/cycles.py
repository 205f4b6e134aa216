"""Groups and transfers that wait on each other, and which rank in the cycle left the common order."""

import collections
from collections.abc import Sequence

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.branches import guard_of, loop_left
from whyhang.analysis.live.causes.candidates import MAX_GROUPS, Candidate, call_site, waiting
from whyhang.analysis.live.causes.habits import MissedCall, missed_call_of, token
from whyhang.analysis.live.causes.overtaking import Outlier, is_ahead, overtaken
from whyhang.analysis.live.causes.streams import in_transfer
from whyhang.analysis.live.graph import Node, Operation, RootCause
from whyhang.analysis.live.states import JobView, ranks_of, signature
from whyhang.knowledge.frameworks import framework_call
from whyhang.knowledge.stacks import own_frame, place_of, stack_of
from whyhang.model import Call, Cause, Fact, Pending, Stack
from whyhang.model.history import unpack_calls
from whyhang.model.states import TRANSFERS

_MAX_COMPARED = 8
_MAX_SUSPECTS = 256


def explain_cycle(job: JobView, root_cause: RootCause) -> Candidate:
    missed_calls = _missed_calls(root_cause)
    for node, missed_call in missed_calls.items():
        if node.position and node.position.on_device and not missed_call.postponed:
            return _skipped(
                job,
                root_cause,
                [other for other in missed_calls if missed_calls[other] == missed_call],
                missed_call.expected,
            )
    for node in root_cause.operations:
        if node.operation and not missed_calls and (ahead := _went_past(job, node.operation, node.targets)):
            return _passed_over(job, root_cause, node.operation, ahead)
    core = _core(root_cause.operations)
    operations = [node.operation for node in core if node.operation]
    awaited, in_core = {target for node in core for target in node.targets}, set(core)
    awaited.update(lead for node in tuple(awaited) if node.is_a_relay for lead in node.leads)
    inside = [node for node in root_cause.nodes if node.kind == "collective"]
    inside = [node for node in inside if node in awaited and node.targets[0] in in_core] or inside
    transfers = any(operation.op in TRANSFERS for operation in operations)
    outlier = _started_alone(job, inside) or (None if missed_calls else overtaken(job, core[:_MAX_COMPARED]))
    if outlier is None and not transfers:
        outlier = _odd_one_out(job, inside, operations, missed_calls)
    elif outlier is None and not missed_calls:
        outlier = _in_a_framework(job, root_cause) or _left_waiting(job, inside)
    suspects, skipped, added_at = outlier or Outlier(ranks_of(missed_calls or inside))
    first = next((node for node in inside if node.rank in suspects), inside[0])
    if ran_out := _ran_out(job, root_cause, inside):
        return ran_out
    if skipped and added_at and not transfers:
        return _one_sided(job, root_cause, inside, Outlier(suspects, skipped, added_at), first)
    links = [_link(node) for node in inside[:MAX_GROUPS]]
    at, guard, advice = None, None, Fact("pair_transfers" if transfers else "one_order")
    if skipped:
        is_a_half = skipped.op in TRANSFERS
        lacking = next((node for node in inside if node not in skipped.waiters), first) if added_at else first
        guard = None if is_a_half else guard_of(job, stack_of(skipped.waiters[0]), stack_of(lacking))
        at = added_at or (guard.frame if guard else call_site(skipped.waiters[0]))
        if is_a_half:
            advice = Fact("other_half", suspects, call=skipped.position.call)
        elif guard or transfers:
            advice = Fact("same_branch", block=guard.block if guard else None)
    if queued := _held_back_by_one_queue(inside[:_MAX_COMPARED]):
        advice = queued
    more = len(inside) - len(links) or None
    facts = [Fact("cycle", ranks_of(inside), parts=links, number=more), *waiting(root_cause.waiters)]
    framed = [stack for node in (first, *inside[:MAX_GROUPS]) if framework_call(stack := stack_of(node), "")]
    # The user does not write a framework's transfers.
    facts += [advice] * (not framed or guard is not None) + [Fact("framework", stack=s, names=[""]) for s in framed[:1]]
    cause: Cause = "collective_mismatch" if guard and not guard.about_rank else "group_cycle"
    is_guessed = not root_cause.proven and any(_is_guessed(job, node) for node in core)
    return Candidate(cause, facts, suspects, at, call_site(first), "inferred" if is_guessed else "observed")


def _held_back_by_one_queue(inside: list[Node]) -> Fact | None:
    """A rank has issued the half that a peer waits for, but behind its transfer with another peer.

    In torch 2.15 and 2.16, nccl2 runs a group's transfers in order. The old backend, unless given a `device_id`, and
    nccl-lazy give each pair of ranks a communicator of its own.
    """
    waits = {(node.rank, node.position.call.op, node.position.peer) for node in inside if node.position}
    for node in inside:
        head = node.position.pending if node.position else None
        history = node.process.history if node.process else None
        log = history.group(head.group) if history and head else None
        if head is None or head.call.op not in TRANSFERS or log is None or log.backend != "nccl2":
            continue
        for later in _queue(node):
            other_half = "recv" if later.call.op == "send" else "send"
            if later.group == head.group and later.peer != head.peer and (later.peer, other_half, node.rank) in waits:
                return Fact("one_queue", ranks_of([node]), call=later.call, other_call=head.call)
    return None


def _one_sided(job: JobView, root_cause: RootCause, inside: list[Node], outlier: Outlier, culprit: Node) -> Candidate:
    """One side made a call that the other never will. That they wait in two groups is only the result."""
    assert outlier.passed_over
    makers, operation = outlier.passed_over.waiters, outlier.passed_over
    lacking = [node for node in inside if node not in makers] or inside
    fact = Fact("added" if culprit in makers else "skipped", ranks_of(makers), ranks_of(lacking), group=operation.group)
    fact = fact._replace(call=operation.position.call)
    candidate = _mismatch(job, root_cause, fact, outlier.suspects, stack_of(makers[0]), lacking[0], culprit)
    return candidate._replace(went_wrong_at=outlier.at, stuck_at=call_site(culprit))


def _ran_out(job: JobView, root_cause: RootCause, inside: list[Node]) -> Candidate | None:
    """One rank is past the loop that the others wait in, and which it had been in itself."""
    everyone = [node for node in root_cause.nodes if node.kind == "collective"][:_MAX_SUSPECTS]
    for past in inside[:_MAX_COMPARED]:
        history, rest = past.process.history if past.process else None, [n for n in everyone if n.rank != past.rank]
        order = unpack_calls(history.order) if history else []
        if history is None or len(order) < 2 or not rest or (past.position and past.position.on_device):
            continue
        previous = history.calls[order[-2]].stack
        loops = {loop_left(job, stack_of(node), stack_of(past), previous) for node in rest}
        if len(loops) == 1 and (loop := loops.pop()) and past.position and rest[0].position:
            guards = [guard for node in rest if (guard := guard_of(job, stack_of(node), stack_of(past)))]
            if not all(guard.block.breaks for guard in guards):
                continue  # It may have skipped this one call, in the last turn.
            fact = Fact("ran_out", ranks_of(rest), ranks_of([past]), other_call=past.position.call)
            remedy = Fact("leave_together", block=guards[0].block) if guards else Fact("same_batches")
            return Candidate(
                "uneven_work", [fact, remedy, *waiting(root_cause.waiters)], fact.others, loop, call_site(past)
            )
    return None


def _is_guessed(job: JobView, node: Node) -> bool:
    """A member whose numbers are lost may have finished the operation."""
    operation = node.operation
    assert operation
    views = job.frontier.views(operation.group or "")
    lost = operation.seq and any(t.kind == "collective" and t.rank not in views for t in node.targets)
    return not operation.needs_all or operation.position.presumed or bool(lost and operation.position.on_device)


def _missed_calls(root_cause: RootCause) -> dict[Node, MissedCall]:
    """The members that have left their own patterns by a call that the cycle waits for, unless all have."""
    suspects = [node for node in root_cause.nodes if node.kind == "collective"][:_MAX_SUSPECTS]
    positions = [node.position for node in suspects if node.position]
    awaited = {token(position.call) for position in positions}
    peers = {position.peer for position in positions}
    missed_calls = {
        node: missed_call
        for node in suspects
        if node.process
        and (missed_call := missed_call_of(node.process.history))
        and (node.rank in peers if missed_call.expected.op in TRANSFERS else token(missed_call.expected) in awaited)
    }
    return missed_calls if len(missed_calls) < len(suspects) else {}


def _skipped(job: JobView, root_cause: RootCause, nodes: list[Node], call: Call) -> Candidate:
    fact = Fact("left_its_pattern", ranks_of(nodes), call=call)
    candidate = _mismatch(job, root_cause, fact, ranks_of(nodes), call.stack, nodes[0], nodes[0])
    return candidate._replace(cause="group_cycle") if call.op in TRANSFERS else candidate


def _core(operations: list[Node]) -> list[Node]:
    """Operations that wait for each other directly, if any do. A longer way round passes through their victims."""
    below = {node: {t.targets[0] for t in node.targets if t.kind == "collective"} for node in operations}
    mutual = [node for node in operations if any(node in below.get(other, ()) for other in below[node])]
    return mutual or operations


def _queue(node: Node) -> tuple[Pending, ...]:
    return node.process.pending if node.process else ()


def _went_past(job: JobView, operation: Operation, absent: list[Node]) -> list[Node]:
    """Members that lack this call, and have queued one that its waiters queued behind it."""
    pending = operation.position.pending
    if pending is None or pending.seq is None or not operation.position.on_device:
        return []
    queue = _queue(operation.waiters[0])
    later = {(p.group, p.seq) for p in queue[queue.index(pending) + 1 :] if p.seq} if pending in queue else set()
    views = job.frontier.views(pending.group)

    def lacks_it(node: Node) -> bool:
        view = views.get(node.rank) if node.rank is not None else None
        if view is None or (view.log.issued or 0) < (operation.seq or 0):
            return view is not None
        theirs = view.call(operation.seq or 0)
        if theirs is None or not theirs.stack or not pending.call.stack:
            return False
        return site(theirs) != site(pending.call) and not _is_reordered(queue, _queue(node))

    return [node for node in absent if lacks_it(node) and any((p.group, p.seq) in later for p in _queue(node))]


def _is_reordered(one: Sequence[Pending], other: Sequence[Pending]) -> bool:
    """Whether two queues begin with the same calls in different orders, and are in step after them.

    It takes two lines for a branch to change the order, so a call from another line is not for that a different one.
    """
    unmatched: set[object] = set()
    for length, pair in enumerate(zip(one, other, strict=False), 1):
        for pending in pair:
            unmatched ^= {(pending.group, pending.seq, signature(pending.call))}
        if not unmatched:
            following = [[(p.group, p.seq, site(p.call)) for p in queue[length : length + 1]] for queue in (one, other)]
            return following[0] == following[1]
    return False


def _passed_over(job: JobView, root_cause: RootCause, operation: Operation, ahead: list[Node]) -> Candidate:
    call, lacking, makers = operation.position.call, ranks_of(ahead), tuple(sorted(operation.ranks))
    history = job.ranks[lacking[0]].history
    habit = history is not None and bool(call.stack) and site(call) in map(site, history.calls)
    fact = Fact("skipped", makers, lacking, call=call, group=operation.group)
    suspects = lacking
    if len(lacking) >= len(makers) and not _others_made_it(job, operation):
        fact, suspects = fact._replace(kind="added"), makers if len(makers) < len(lacking) and not habit else ()
    stuck = next((node for node in (*ahead, *operation.waiters) if node.rank in suspects), ahead[0])
    return _mismatch(job, root_cause, fact, suspects, stack_of(operation.waiters[0]), ahead[0], stuck)


def _mismatch(
    job: JobView, root_cause: RootCause, fact: Fact, suspects: Sequence[int], stack: Stack, lacking: Node, stuck: Node
) -> Candidate:
    """`stack` is of the call that `lacking` did not make."""
    guard = guard_of(job, stack, stack_of(lacking))
    at, block = (guard.frame, guard.block) if guard else (own_frame(stack), None)
    facts = [fact, *waiting(root_cause.waiters), Fact("same_branch", block=block)]
    facts.append(Fact("framework", stack=stack, names=[fact.kind]))
    return Candidate("collective_mismatch", facts, suspects, at, place_of(stuck.stack or stack_of(stuck)), branch=block)


def _link(node: Node) -> Fact:
    operation = node.targets[0].operation
    assert operation
    return in_transfer(node, "link")._replace(group=None if operation.op in TRANSFERS else operation.group)


def _started_alone(job: JobView, inside: list[Node]) -> Outlier | None:
    """A library's thread makes the call for its rank, and was started under a test of the rank."""
    aside = [node for node in inside if node.frame is None and node.thread and node.thread.origin]
    rest = [node for node in inside if node not in aside]
    guard = guard_of(job, stack_of(aside[0]), stack_of(rest[0])) if aside and rest else None
    return Outlier(ranks_of(aside), aside[0].targets[0].operation, guard.frame) if guard and guard.about_rank else None


def _in_a_framework(job: JobView, root_cause: RootCause) -> Outlier | None:
    """Every rank has to make such a call, as with a pipeline's `step`. The fewer are the odd ones, in it or past it."""
    everyone = [node for node in root_cause.waiters if node.position and not node.position.on_device]
    past = [node for node in everyone if not framework_call(stack_of(node), "")]
    within = [node for node in everyone if node not in past and node.position and node.position.call.op in TRANSFERS]
    if not within or not past or len(ranks_of(everyone)) < job.world_size:
        return None
    guard = guard_of(job, stack_of(within[0]), stack_of(past[0]))
    if len(within) == len(past) and not (guard and guard.about_rank):
        return None
    return Outlier(ranks_of(within if len(within) <= len(past) else past), within[0].targets[0].operation)


def _left_waiting(job: JobView, inside: list[Node]) -> Outlier | None:
    """A rank that went on to a collective, while its peer waits in a transfer that no condition of its own led to."""
    moving = [node for node in inside if node.position and node.position.call.op in TRANSFERS]
    gone = [node for node in inside if node not in moving]
    if len(ranks_of(gone)) != 1 or not moving or any(n.position and n.position.on_device for n in inside):
        return None
    if is_ahead(job, gone[0], moving[0]) is False:
        return None
    guard = guard_of(job, stack_of(moving[0]), stack_of(gone[0]))
    return None if guard and not guard.about_rank else Outlier(ranks_of(gone), moving[0].targets[0].operation)


def _odd_one_out(
    job: JobView, inside: list[Node], operations: list[Operation], missed_calls: dict[Node, MissedCall]
) -> Outlier | None:
    """The suspects, and the operation that they passed over, if the rest of the job shows which order is meant."""
    if missed_calls:
        expected = {token(missed_call.expected) for missed_call in missed_calls.values()}
        return Outlier(
            ranks_of(missed_calls), next((op for op in operations if token(op.position.call) in expected), None)
        )
    few = operations if len(operations) <= _MAX_COMPARED else []
    usual = [operation for operation in few if _others_made_it(job, operation)]
    if len(usual) == 1:
        return Outlier(ranks_of(set(inside) - set(usual[0].waiters)), usual[0])
    if operations[0].position.on_device and len({len(job.members(op.group or "")) for op in operations}) > 1:
        return None  # A larger group gathers a larger crowd, whoever is wrong.
    crowds = collections.Counter(site(op.position.call) for op in operations for _ in op.waiters).most_common()
    if len(crowds) == 2 and crowds[0][1] > crowds[1][1]:
        return Outlier(ranks_of(n for n in inside if n.position and site(n.position.call) == crowds[1][0]))
    fewer, *more = sorted(operations, key=lambda operation: len(operation.waiters))
    is_one_team = len(more) == 1 and job.members(fewer.group or "") == job.members(more[0].group or "")
    if is_one_team and len(fewer.waiters) < len(more[0].waiters):
        return Outlier(ranks_of(fewer.waiters))
    return None


def _others_made_it(job: JobView, operation: Operation) -> bool:
    """Whether a rank outside the group has finished the same call, at the same number, in a group of its own."""
    members, wanted = set(job.members(operation.group or "")), site(operation.position.call)
    for rank, process in job.ranks.items():
        history = process.history
        if rank not in members and history and operation.seq and operation.position.call.stack:
            for log in history.groups:
                call = history.call_at(log, operation.seq) if (log.completed or 0) >= operation.seq else None
                if call and call.op == operation.op and site(call) == wanted:
                    return True
    return False
