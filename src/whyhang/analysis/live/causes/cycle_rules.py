"""The rules that choose whom to accuse in a cycle. Each returns None where it does not apply.

`rules.py` has their order, and a rule may count on those above it there having stayed silent.
"""

import collections
from collections.abc import Hashable, Sequence

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.branches import guard_of, guards_of, loop_left
from whyhang.analysis.live.causes.candidates import (
    Candidate,
    call_site,
    first_of_ranks,
    history_of,
    is_on_device,
    waiting,
)
from whyhang.analysis.live.causes.cycles import MAX_COMPARED, Cycle, Outlier, accuse, as_mismatch, queue_of
from whyhang.analysis.live.causes.habits import token
from whyhang.analysis.live.causes.overtaking import is_ahead, outlier_of_overtaken
from whyhang.analysis.live.causes.remedies import for_a_loop
from whyhang.analysis.live.causes.waited_calls import branch_point_of
from whyhang.analysis.live.graph import Node, Operation
from whyhang.analysis.live.states import JobView, ranks_of, signature
from whyhang.knowledge.frameworks import framework_call
from whyhang.knowledge.stacks import stack_of
from whyhang.model import Fact, Pending, Stack
from whyhang.model.history import unpack_calls
from whyhang.model.states import TRANSFERS


def missed_usual_call_on_gpu(cycle: Cycle) -> Candidate | None:
    """Accuse the ranks whose hosts left out a call that had always come next, and queued the later ones without it."""
    for node, missed in cycle.missed_calls.items():
        if not is_on_device(node) or missed.postponed:
            continue
        alike = [other for other, theirs in cycle.missed_calls.items() if theirs == missed]
        suspects = ranks_of(alike)
        call = missed.expected
        rest = [other for other in cycle.members if other not in alike]
        summary = Fact("left_its_pattern", suspects, call=call)
        candidate = as_mismatch(cycle, summary, suspects=suspects, makers=rest, lacking=alike, stuck=alike[0])
        return candidate._replace(cause="group_cycle") if call.op in TRANSFERS else candidate
    return None


def queued_past_the_call(cycle: Cycle) -> Candidate | None:
    """Accuse the smaller side, where some members lack a GPU collective and have queued one that comes after it."""
    if cycle.missed_calls:
        return None
    for node in cycle.root_cause.operations:
        assert node.operation
        ahead = _members_past(cycle.job, node.operation, absent=node.targets)
        if ahead:
            return _skipped_or_added(cycle, node.operation, ahead)
    return None


def _members_past(job: JobView, operation: Operation, absent: list[Node]) -> list[Node]:
    """Return the members that lack this call, and have queued one that its waiters queued behind it."""
    pending = operation.position.pending
    if pending is None or pending.seq is None or not operation.position.on_device:
        return []
    queue = queue_of(operation.waiters[0])
    if pending not in queue:
        return []
    behind_it = {(later.group, later.seq) for later in queue[queue.index(pending) + 1 :] if later.seq}
    found = []
    for node in absent:
        has_a_later_one = any((theirs.group, theirs.seq) in behind_it for theirs in queue_of(node))
        if has_a_later_one and _lacks(job, node, pending=pending, queue=queue):
            found.append(node)
    return found


def _lacks(job: JobView, node: Node, *, pending: Pending, queue: Sequence[Pending]) -> bool:
    """Whether a member is known not to have made the call `pending`, which is in another member's `queue`."""
    if node.rank is None or pending.seq is None:
        return False
    record = job.frontier.records(pending.group).get(node.rank)
    if record is None:
        return False
    if (record.log.issued or 0) < pending.seq:
        return True
    theirs = record.call(pending.seq)
    if theirs is None or not theirs.stack or not pending.call.stack:
        return False
    return site(theirs) != site(pending.call) and not _is_reordered(queue, queue_of(node))


def _is_reordered(one: Sequence[Pending], other: Sequence[Pending]) -> bool:
    """Whether two queues begin with the same calls in different orders, and are in step after them.

    It takes two lines for a branch to change the order, so a call from another line is not for that a different one.
    """
    unmatched: set[Hashable] = set()
    for length, pair in enumerate(zip(one, other, strict=False), start=1):
        for pending in pair:
            unmatched ^= {(pending.group, pending.seq, signature(pending.call))}
        if not unmatched:
            return _call_at(one, length) == _call_at(other, length)
    return False


def _call_at(queue: Sequence[Pending], index: int) -> Hashable:
    if index >= len(queue):
        return None
    pending = queue[index]
    return pending.group, pending.seq, site(pending.call)


def _skipped_or_added(cycle: Cycle, operation: Operation, ahead: list[Node]) -> Candidate:
    """Decide whether the members that are `ahead` skipped the operation, or its waiters added it."""
    call = operation.position.call
    lacking = ranks_of(ahead)
    makers = tuple(sorted(operation.ranks))
    if len(lacking) < len(makers) or _others_made_it(cycle.job, operation):
        kind = "skipped"
        suspects = lacking
    else:
        kind = "added"
        history = cycle.job.ranks[lacking[0]].history
        used_to_make_it = history is not None and bool(call.stack) and site(call) in map(site, history.calls)
        suspects = makers if len(makers) < len(lacking) and not used_to_make_it else ()
    return as_mismatch(
        cycle,
        Fact(kind, makers, lacking, call=call, group=operation.group),
        suspects=suspects,
        makers=operation.waiters,
        lacking=ahead,
        stuck=first_of_ranks([*ahead, *operation.waiters], suspects, default=ahead[0]),
    )


def left_the_loop(cycle: Cycle) -> Candidate | None:
    """Accuse a rank that is past the loop which all the others wait in, and which it had been in itself."""
    for node in cycle.inside[:MAX_COMPARED]:
        if candidate := _if_past_the_loop(cycle, node):
            return candidate
    return None


def _if_past_the_loop(cycle: Cycle, past: Node) -> Candidate | None:
    rest = [node for node in cycle.members if node.rank != past.rank]
    previous = _stack_of_previous_call(past)
    if previous is None or past.position is None or past.position.on_device or not rest:
        return None
    loops = {loop_left(cycle.job, stack_of(node), stack_of(past), previous=previous) for node in rest}
    if len(loops) != 1 or None in loops:
        return None
    found = (guard_of(cycle.job, stack_of(node), stack_of(past)) for node in rest)
    guards = [guard for guard in found if guard]
    if not all(guard.block.breaks for guard in guards):
        return None  # It may have skipped this one call, in the last iteration.

    suspects = ranks_of([past])
    summary = Fact("ran_out", ranks_of(rest), suspects, other_call=past.position.call)
    loop = loops.pop()
    call = rest[0].position.call if rest[0].position else past.position.call
    branch_point = branch_point_of(cycle.job, call, rest, lacking=suspects, other=stack_of(past))
    return Candidate(
        cause="uneven_work",
        facts=[summary, *waiting(cycle.root_cause.waiters), *for_a_loop(branch_point, loop)],
        suspects=suspects,
        went_wrong_at=loop,
        stuck_at=call_site(past),
    )


def _stack_of_previous_call(node: Node) -> Stack | None:
    """Return the stack of the call that a host made before the one that it waits in."""
    history = history_of(node)
    if history is None:
        return None
    order = unpack_calls(history.order)
    return history.calls[order[-2]].stack if len(order) >= 2 else None


def thread_started_by_some_ranks(cycle: Cycle) -> Candidate | None:
    """Accuse the ranks whose call is made by a library's thread that was started under a test of the rank."""
    in_library = []
    rest = []
    for node in cycle.inside:
        if node.frame is None and node.thread and node.thread.origin:
            in_library.append(node)
        else:
            rest.append(node)
    if not in_library or not rest:
        return None
    guard = guard_of(cycle.job, stack_of(in_library[0]), stack_of(rest[0]))
    if guard is None or not guard.about_rank:
        return None
    return accuse(cycle, Outlier(ranks_of(in_library), in_library[0].targets[0].operation, at=guard.frame))


def further_on_in_the_program(cycle: Cycle) -> Candidate | None:
    """Accuse the members that are past a collective which they did not make, unless its waiters have added a call."""
    if cycle.missed_calls:
        return None
    for node in cycle.core[:MAX_COMPARED]:
        if outlier := outlier_of_overtaken(cycle.job, node):
            return accuse(cycle, outlier)
    return None


def missed_usual_call(cycle: Cycle) -> Candidate | None:
    """Accuse the ranks that have left out or put off a call that had always come next."""
    if not cycle.missed_calls:
        return None
    passed_over = None
    if not cycle.has_transfers:
        expected = {token(missed.expected) for missed in cycle.missed_calls.values()}
        matching = (operation for operation in cycle.operations if token(operation.position.call) in expected)
        passed_over = next(matching, None)
    return accuse(cycle, Outlier(ranks_of(cycle.missed_calls), passed_over))


def other_groups_made_the_call(cycle: Cycle) -> Candidate | None:
    """Accuse the ranks that are missing from the one collective of the cycle that parallel groups have finished."""
    if cycle.has_transfers or len(cycle.operations) > MAX_COMPARED:
        return None
    usual = [operation for operation in cycle.operations if _others_made_it(cycle.job, operation)]
    if len(usual) != 1:
        return None
    missing = set(cycle.inside) - set(usual[0].waiters)
    return accuse(cycle, Outlier(ranks_of(missing), passed_over=usual[0]))


def _others_made_it(job: JobView, operation: Operation) -> bool:
    """Whether a rank outside the group has finished the same call, at the same number, in a group of its own."""
    if not operation.seq or not operation.position.call.stack:
        return False
    members = set(job.members(operation.group or ""))
    wanted = site(operation.position.call)
    for rank, process in job.ranks.items():
        if rank in members or process.history is None:
            continue
        for log in process.history.groups:
            if (log.completed or 0) < operation.seq:
                continue
            call = process.history.call_at(log, operation.seq)
            if call and site(call) == wanted:
                return True
    return False


def fewer_ranks_in_the_call(cycle: Cycle) -> Candidate | None:
    """Accuse the smaller side, where the ranks wait at two call sites, or in two groups with the same members."""
    if cycle.has_transfers:
        return None
    operations = cycle.operations
    members = [cycle.job.members(operation.group or "") for operation in operations]
    if operations[0].position.on_device and len(set(map(len, members))) > 1:
        return None  # A larger group gathers more waiters, whoever is wrong.

    waiters_at: collections.Counter[Hashable] = collections.Counter()
    for operation in operations:
        waiters_at[site(operation.position.call)] += len(operation.waiters)
    if len(waiters_at) == 2 and len(set(waiters_at.values())) == 2:
        rarer = min(waiters_at, key=waiters_at.__getitem__)
        there = [node for node in cycle.inside if node.position and site(node.position.call) == rarer]
        return accuse(cycle, Outlier(ranks_of(there)))

    if len(operations) == 2 and members[0] == members[1]:
        fewer, more = sorted((operation.waiters for operation in operations), key=len)
        if len(fewer) < len(more):
            return accuse(cycle, Outlier(ranks_of(fewer)))
    return None


def framework_call_on_some_ranks(cycle: Cycle) -> Candidate | None:
    """Accuse the smaller side, where only some ranks are in a framework's call that all have to make.

    A pipeline's `step` is such a call. Of equal sides, it is the one that a test of the rank led into the call.
    """
    if not cycle.has_transfers:
        return None
    on_hosts = [node for node in cycle.root_cause.waiters if node.position and not node.position.on_device]
    within = []
    outside = []
    for node in on_hosts:
        if not framework_call(stack_of(node)):
            outside.append(node)
        elif _is_in_a_transfer(node):
            within.append(node)
    if not within or not outside or len(ranks_of(on_hosts)) < cycle.job.world_size:
        return None
    if len(within) == len(outside):
        guard = guard_of(cycle.job, stack_of(within[0]), stack_of(outside[0]))
        if guard is None or not guard.about_rank:
            return None
    fewer = within if len(within) <= len(outside) else outside
    return accuse(cycle, Outlier(ranks_of(fewer), passed_over=within[0].targets[0].operation))


def left_a_peer_waiting(cycle: Cycle) -> Candidate | None:
    """Accuse the one rank that went on to a collective, while its peer waits in a send or receive."""
    if not cycle.has_transfers or any(map(is_on_device, cycle.inside)):
        return None
    in_transfers = [node for node in cycle.inside if _is_in_a_transfer(node)]
    gone_on = [node for node in cycle.inside if not _is_in_a_transfer(node)]
    if len(ranks_of(gone_on)) != 1 or not in_transfers:
        return None
    peer = in_transfers[0]
    is_past_its_peer = is_ahead(cycle.job, gone_on[0], peer)
    if is_past_its_peer is False:
        return None
    if is_past_its_peer is None and _is_inside_a_branch(cycle.job, gone_on[0], peer):
        return None  # The peer may be the one that is ahead, having gone round the collective.
    guard = guard_of(cycle.job, stack_of(peer), stack_of(gone_on[0]))
    if guard and not guard.about_rank:
        return None  # A condition of the peer's own may have led it to a transfer that nobody expects.
    return accuse(cycle, Outlier(ranks_of(gone_on), passed_over=peer.targets[0].operation))


def _is_inside_a_branch(job: JobView, node: Node, other: Node) -> bool:
    """Whether the call of `node` is inside a branch that `other` may not have taken."""
    return any(not guard.jumps for guard in guards_of(job, stack_of(node), stack_of(other)))


def _is_in_a_transfer(node: Node) -> bool:
    return node.position is not None and node.position.call.op in TRANSFERS


def whole_cycle(cycle: Cycle) -> Candidate:
    """Accuse every rank that waits in one operation of the cycle and is missing from another."""
    return accuse(cycle, Outlier(ranks_of(cycle.inside)))
