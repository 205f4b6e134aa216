"""The way to a call that some ranks wait in, where the others are in another group's call or have finished."""

from collections.abc import Sequence

from whyhang.analysis.live.causes import remedies
from whyhang.analysis.live.causes.branches import has_got_past, loop_left
from whyhang.analysis.live.causes.candidates import history_of
from whyhang.analysis.live.causes.habits import token
from whyhang.analysis.live.causes.remedies import BranchPoint
from whyhang.analysis.live.causes.ways import Way
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.analysis.live.states.batches import unequal_batches
from whyhang.knowledge.stacks import stack_of
from whyhang.model import Call, Fact, Frame, History, Pending, Stack
from whyhang.model.history import unpack_calls


def branch_point_of(
    job: JobView, made: Call, makers: Sequence[Node], *, lacking: Sequence[int], other: Stack
) -> BranchPoint:
    """Return the way to a call that the threads `makers` wait in, and that the ranks at `other` did not make."""
    maker = makers[0]
    waits_in_it = maker.position is not None and token(maker.position.call) == token(made)
    pending = maker.position.pending if maker.position and waits_in_it else None
    before = _shared_calls(job, maker, pending, lacking) if pending else []
    way = Way(
        job,
        stack_of(maker) if waits_in_it else made.stack,
        other,
        before=before,
        since=(made,),
        is_from_the_start=pending is not None and pending.seq == len(before) + 1,
    )
    by_rank = [guard for guard in way.library_guards if guard.about_rank]
    last = _last_call_before(job, pending, lacking) if pending else ()
    guards = [guard for guard in way.guards() if not has_got_past(guard, last)]
    return BranchPoint(way, ranks_of(makers), lacking, guards or by_rank)


def _last_call_before(job: JobView, pending: Pending, ranks: Sequence[int]) -> Stack:
    """Return the stack of the call that the first of `ranks` made just before a collective that it lacks."""
    process = job.ranks.get(ranks[0]) if ranks else None
    calls = _calls_before(process.history if process else None, pending)
    return calls[-1].stack if calls else ()


def _shared_calls(job: JobView, maker: Node, pending: Pending, lacking: Sequence[int]) -> list[Call]:
    """Return the group's collectives before a pending one, unless the last of them paired wrongly."""
    calls = _calls_before(history_of(maker), pending)
    other = job.ranks.get(lacking[0]) if lacking else None
    theirs = _calls_before(other.history if other else None, pending)
    return [] if calls and theirs and calls[-1].stack != theirs[-1].stack else calls


def _calls_before(history: History | None, pending: Pending) -> list[Call]:
    log = history.group(pending.group) if history else None
    if history is None or log is None or pending.seq is None or log.issued is None:
        return []
    recent = unpack_calls(log.recent)
    end = len(recent) - (log.issued - pending.seq) - 1
    return [history.calls[index] for index in recent[: max(end, 0)]]


def for_an_early_end(job: JobView, finished: Sequence[int], waiters: Sequence[Node]) -> tuple[list[Fact], Frame | None]:
    """Return what to say of ranks that have finished while others wait in a call, and the line that went wrong."""
    makers = [node for node in waiters if node.position and node.rank not in finished]
    if not makers or makers[0].position is None:
        return [Fact("why_finished", finished)], loop_left(job, stack_of(waiters[0]), ()) if waiters else None
    branch_point = branch_point_of(job, makers[0].position.call, makers, lacking=finished, other=())
    loop = loop_left(job, branch_point.way.stack, ())
    guard = branch_point.guard
    had_fewer_batches = unequal_batches(job, branch_point.ranks, finished) is not None
    if guard and not guard.block.breaks and (guard.about_rank or not had_fewer_batches):
        return remedies.for_a_call(branch_point, is_new=False), guard.frame if branch_point.branch else loop
    if loop or had_fewer_batches:
        return remedies.for_a_loop(branch_point, loop), guard.frame if guard and not had_fewer_batches else loop
    return [Fact("why_finished", finished)], None
