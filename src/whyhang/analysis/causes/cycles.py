"""Groups and transfers that wait on each other, and which rank in the cycle left the common order."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.analysis.alignment import site
from whyhang.analysis.causes import words
from whyhang.analysis.causes.branches import guard_of
from whyhang.analysis.frontier import call_at
from whyhang.analysis.graph import Bottom
from whyhang.analysis.habits import Lapse, lapse_of, token
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node, Operation
from whyhang.analysis.positions import TRANSFERS
from whyhang.analysis.stacks import own_frame
from whyhang.model.code import Stack
from whyhang.model.diagnosis import Confidence, Finding
from whyhang.model.history import Call, Pending
from whyhang.model.ranks import name_ranks

_MAX_COMPARED = 8
_MAX_SUSPECTS = 256


class _Odd(NamedTuple):
    culprits: tuple[int, ...]
    passed_over: Operation | None = None


def explain_cycle(job: Job, bottom: Bottom) -> Finding:
    lapses = _lapses(bottom)
    for node, lapse in lapses.items():
        if node.position and node.position.on_device and not lapse.postponed:
            return _skipped(job, bottom, [other for other in lapses if lapses[other] == lapse], lapse.expected)
    for node in bottom.operations:
        if node.operation and not lapses and (ahead := _went_past(job, node.operation, node.targets)):
            return _passed_over(job, bottom, node.operation, ahead)
    core = _core(bottom.operations)
    operations = [node.operation for node in core if node.operation]
    awaited, in_core = {target for node in core for target in node.targets}, set(core)
    inside = [node for node in bottom.nodes if node.kind == "collective"]
    inside = [node for node in inside if node in awaited and node.targets[0] in in_core] or inside
    transfers = any(operation.op in TRANSFERS for operation in operations)
    if transfers:
        odd = None if lapses else _left_waiting(job, inside)
    else:
        odd = _odd_one_out(job, inside, operations, lapses)
    culprits, skipped = odd or _Odd(words.ranks_of(lapses or inside))
    first = next((node for node in inside if node.rank in culprits), inside[0])
    links = [_link(job, node) for node in inside[: words.MAX_GROUPS]]
    step = "Make all ranks enter these groups' collectives in one order."
    if transfers:
        step = "Pair each send with a recv: let every other rank receive first, or use `batch_isend_irecv`."
    at, guard = None, None
    if skipped:
        guard = guard_of(job, words.stack_of(skipped.waiters[0]), words.stack_of(first))
        at = guard.frame if guard else words.place_of(words.stack_of(skipped.waiters[0]))
        if transfers:
            guard, at = None, words.place_of(words.stack_of(skipped.waiters[0]))
            step = f"Find why {name_ranks(culprits)} went on without its half of this {skipped.op}."
        elif guard:
            step = f"Every member of the group must get past `{words.clip(guard.block.text, 70)}` the same way."
    return Finding(
        "collective_mismatch" if guard and not guard.about_rank else "group_cycle",
        _confidence(job, bottom, core),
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


def _confidence(job: Job, bottom: Bottom, operations: Sequence[Node]) -> Confidence:
    def is_guessed(node: Node) -> bool:
        """A member whose numbers are lost may have finished the operation."""
        operation = node.operation
        assert operation
        views = job.frontier.views(operation.group or "")
        lost = operation.seq and any(t.kind == "collective" and t.rank not in views for t in node.targets)
        return not operation.needs_all or operation.position.presumed or bool(lost and operation.position.on_device)

    return "proven" if bottom.proven else "possible" if any(map(is_guessed, operations)) else "likely"


def _lapses(bottom: Bottom) -> dict[Node, Lapse]:
    """The members that have left their own patterns by a call that the cycle waits for, unless all have."""
    suspects = [node for node in bottom.nodes if node.kind == "collective"][:_MAX_SUSPECTS]
    positions = [node.position for node in suspects if node.position]
    awaited = {token(position.call) for position in positions}
    peers = {position.peer for position in positions}
    lapses = {
        node: lapse
        for node in suspects
        if node.process
        and (lapse := lapse_of(node.process.history))
        and (node.rank in peers if lapse.expected.op in TRANSFERS else token(lapse.expected) in awaited)
    }
    return lapses if len(lapses) < len(suspects) else {}


def _skipped(job: Job, bottom: Bottom, nodes: list[Node], call: Call) -> Finding:
    culprits = words.ranks_of(nodes)
    summary = f"{name_ranks(culprits)} skipped {words.a(call.op)} that had always come next, and went on without it."
    finding = _mismatch(job, bottom, summary, culprits, call.stack, nodes[0], nodes[0])
    return replace(finding, cause="group_cycle") if call.op in TRANSFERS else finding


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
    if len(lacking) < len(makers) or _others_made_it(job, operation):
        culprits = lacking
        summary = f"{name_ranks(lacking)} skipped {what} that {words.verb(makers, 'is', 'are')} waiting in."
    else:
        culprits = makers if len(makers) < len(lacking) and not habit else ()
        summary = f"{name_ranks(makers)} called {what} that {name_ranks(lacking)} did not."
    stuck = next((node for node in (*ahead, *operation.waiters) if node.rank in culprits), ahead[0])
    return _mismatch(job, bottom, summary, culprits, words.stack_of(operation.waiters[0]), ahead[0], stuck)


def _mismatch(
    job: Job, bottom: Bottom, summary: str, culprits: tuple[int, ...], stack: Stack, lacking: Node, stuck: Node
) -> Finding:
    """`stack` is of the call that `lacking` did not make."""
    guard = guard_of(job, stack, words.stack_of(lacking))
    at = guard.frame if guard else own_frame(stack)
    step = "Every member of the group must make this call. Look for a condition that differs by rank."
    if guard:
        step = f"Every member of the group must get past `{words.clip(guard.block.text, 70)}` the same way."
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


def _left_waiting(job: Job, inside: list[Node]) -> _Odd | None:
    """A rank that went on to a collective, while its peer waits in a transfer that no condition of its own led to."""
    moving = [node for node in inside if node.position and node.position.call.op in TRANSFERS]
    gone = [node for node in inside if node not in moving]
    if len(words.ranks_of(gone)) != 1 or not moving or any(n.position and n.position.on_device for n in inside):
        return None
    guard = guard_of(job, words.stack_of(moving[0]), words.stack_of(gone[0]))
    return None if guard and not guard.about_rank else _Odd(words.ranks_of(gone), moving[0].targets[0].operation)


def _odd_one_out(job: Job, inside: list[Node], operations: list[Operation], lapses: dict[Node, Lapse]) -> _Odd | None:
    """The culprits, and the operation that they passed over, if the rest of the job shows which order is meant."""
    if lapses:
        expected = {token(lapse.expected) for lapse in lapses.values()}
        return _Odd(
            words.ranks_of(lapses), next((op for op in operations if token(op.position.call) in expected), None)
        )
    few = operations if len(operations) <= _MAX_COMPARED else []
    usual = [operation for operation in few if _others_made_it(job, operation)]
    if len(usual) == 1:
        return _Odd(words.ranks_of(set(inside) - set(usual[0].waiters)), usual[0])
    if operations[0].position.on_device and len({len(job.members(op.group or "")) for op in operations}) > 1:
        return None  # A larger group gathers a larger crowd, whoever is wrong.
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
