"""Groups and transfers that wait on each other, and which rank in the cycle left the common order."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.analysis.alignment import site
from whyhang.analysis.causes import words
from whyhang.analysis.causes.branches import guard_of
from whyhang.analysis.frontier import call_at
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node, Operation
from whyhang.analysis.positions import TRANSFERS
from whyhang.analysis.stacks import own_frame
from whyhang.model.diagnosis import Confidence, Finding
from whyhang.model.history import Pending
from whyhang.model.ranks import name_ranks

_MAX_COMPARED = 8


class _Odd(NamedTuple):
    culprits: tuple[int, ...]
    passed_over: Operation | None = None


def explain_cycle(job: Job, bottom: Bottom) -> Finding:
    for node in bottom.operations:
        if node.operation and (ahead := _went_past(job, node.operation, node.targets)):
            return _passed_over(job, bottom, node.operation, ahead)
    core = _core(bottom.operations)
    operations = [node.operation for node in core if node.operation]
    awaited, in_core = {target for node in core for target in node.targets}, set(core)
    inside = [node for node in bottom.nodes if node.kind == "collective"]
    inside = [node for node in inside if node in awaited and node.targets[0] in in_core] or inside
    transfers = any(operation.op in TRANSFERS for operation in operations)
    culprits, skipped = (not transfers and _odd_one_out(job, inside, operations)) or _Odd(words.ranks_of(inside))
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
        _confidence(bottom, operations),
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


def _confidence(bottom: Bottom, operations: Sequence[Operation]) -> Confidence:
    if bottom.proven:
        return "proven"
    return "likely" if all(op.needs_all and not op.position.presumed for op in operations) else "possible"


def _core(operations: list[Node]) -> list[Node]:
    """Operations that wait for each other directly, if any do. A longer way round passes through their victims."""
    below = {node: {t.targets[0] for t in node.targets if t.kind == "collective"} for node in operations}
    mutual = [node for node in operations if any(node in below.get(other, ()) for other in below[node])]
    return mutual or operations


def _queue(node: Node) -> tuple[Pending, ...]:
    return node.process.history.pending if node.process and node.process.history else ()


def _went_past(job: Job, operation: Operation, absent: list[Node]) -> list[Node]:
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
        return theirs is not None and bool(theirs.stack and pending.call.stack) and site(theirs) != site(pending.call)

    return [node for node in absent if lacks_it(node) and any((p.group, p.seq) in later for p in _queue(node))]


def _passed_over(job: Job, bottom: Bottom, operation: Operation, ahead: list[Node]) -> Finding:
    call, lacking, makers = operation.position.call, words.ranks_of(ahead), tuple(sorted(operation.ranks))
    history = job.ranks[lacking[0]].history
    habit = history is not None and bool(call.stack) and site(call) in map(site, history.calls)
    what = f"{words.a(call.op)} on {words.name_group(job, operation.group or '')}"
    if habit or len(lacking) < len(makers) or _others_made_it(job, operation):
        culprits = lacking
        summary = f"{name_ranks(lacking)} skipped {what} that {words.verb(makers, 'is', 'are')} waiting in."
    else:
        culprits = makers if len(makers) < len(lacking) else ()
        summary = f"{name_ranks(makers)} called {what} that {name_ranks(lacking)} did not."
    stack = words.stack_of(operation.waiters[0])
    guard = guard_of(job, stack, words.stack_of(ahead[0]))
    at = guard.frame if guard else own_frame(stack)
    step = "Every member of the group must make this call. Look for a condition that differs by rank."
    if guard:
        step = f"Every member of the group must get past `{words.clip(guard.block.text, 70)}` the same way."
    stuck = next((node for node in (*ahead, *operation.waiters) if node.rank in culprits), ahead[0])
    return Finding(
        "collective_mismatch",
        "proven" if bottom.proven else "likely",
        words.sentence(summary),
        culprits,
        words.waiting_ranks(bottom.waiters, culprits),
        at,
        words.place_of(stuck.stack or words.stack_of(stuck)),
        tuple(words.describe_waiters(job, bottom.waiters)),
        (step,),
        words.excerpt(job, at, *([(guard.block.line, guard.block.text)] if guard else [])),
    )


def _link(job: Job, node: Node) -> str:
    operation = node.targets[0].operation
    assert operation and node.position
    if operation.op in TRANSFERS or operation.group is None:
        return f"rank {node.rank} in {words.describe_call(node.position.call, node.position.peer)}"
    return f"rank {node.rank} in {operation.op} on {words.name_group(job, operation.group)}"


def _odd_one_out(job: Job, inside: list[Node], operations: list[Operation]) -> _Odd | None:
    """The culprits, and the operation that they passed over, if the rest of the job shows which order is meant."""
    few = operations if len(operations) <= _MAX_COMPARED else []
    usual = [operation for operation in few if _others_made_it(job, operation)]
    if len(usual) == 1:
        return _Odd(words.ranks_of(set(inside) - set(usual[0].waiters)), usual[0])
    crowds = collections.Counter(site(op.position.call) for op in operations for _ in op.waiters).most_common()
    if len(crowds) == 2 and crowds[0][1] > crowds[1][1]:
        return _Odd(words.ranks_of(n for n in inside if n.position and site(n.position.call) == crowds[1][0]))
    return None


def _others_made_it(job: Job, operation: Operation) -> bool:
    """Whether a rank outside the group has finished the same call, at the same number, in a group of its own."""
    members, wanted = set(job.members(operation.group or "")), site(operation.position.call)
    for rank, process in job.ranks.items():
        history = process.history
        if rank not in members and history and operation.seq and operation.position.call.stack:
            for log in history.groups:
                call = call_at(history, log, operation.seq) if (log.completed or 0) >= operation.seq else None
                if call and call.op == operation.op and site(call) == wanted:
                    return True
    return False
