"""The way to a call that some ranks wait in, where the others are in another group's call or have finished."""

from collections.abc import Sequence

from whyhang.analysis.live.causes import remedies
from whyhang.analysis.live.causes.branches import loop_left
from whyhang.analysis.live.causes.candidates import history_of
from whyhang.analysis.live.causes.habits import token
from whyhang.analysis.live.causes.parting import Way
from whyhang.analysis.live.causes.remedies import Parting
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.analysis.live.states.batches import unequal_batches
from whyhang.knowledge.stacks import stack_of
from whyhang.model import Call, Fact, Frame, Stack
from whyhang.model.history import unpack_calls


def parting_of(job: JobView, made: Call, makers: Sequence[Node], *, lacking: Sequence[int], other: Stack) -> Parting:
    """Return the way to a call that the threads `makers` wait in, and that the ranks at `other` did not make."""
    maker = makers[0]
    waits_in_it = maker.position is not None and token(maker.position.call) == token(made)
    before = _calls_before(maker) if waits_in_it else []
    seq = maker.position.pending.seq if maker.position and maker.position.pending else None
    way = Way(
        job,
        stack_of(maker) if waits_in_it else made.stack,
        other,
        before=before,
        since=(made,),
        is_from_the_start=seq == len(before) + 1,
    )
    by_rank = [guard for guard in way.library_guards if guard.about_rank]
    return Parting(way, ranks_of(makers), lacking, way.guards() or by_rank)


def _calls_before(node: Node) -> list[Call]:
    """Return the collectives that a thread's group had before the one that it waits in."""
    history = history_of(node)
    pending = node.position.pending if node.position else None
    log = history.group(pending.group) if history and pending else None
    if history is None or pending is None or log is None or pending.seq is None or log.issued is None:
        return []
    recent = unpack_calls(log.recent)
    end = len(recent) - (log.issued - pending.seq) - 1
    return [history.calls[index] for index in recent[: max(end, 0)]]


def for_an_early_end(job: JobView, finished: Sequence[int], waiters: Sequence[Node]) -> tuple[list[Fact], Frame | None]:
    """Return what to say of ranks that have finished while others wait in a call, and the line that went wrong."""
    makers = [node for node in waiters if node.position and node.rank not in finished]
    if not makers or makers[0].position is None:
        return [Fact("why_finished", finished)], loop_left(job, stack_of(waiters[0]), ()) if waiters else None
    parting = parting_of(job, makers[0].position.call, makers, lacking=finished, other=())
    loop = loop_left(job, parting.way.stack, ())
    guard = parting.guard
    had_fewer_batches = unequal_batches(job, parting.ranks, finished) is not None
    if guard and not guard.block.breaks and (guard.about_rank or not had_fewer_batches):
        return remedies.for_a_call(parting, is_new=False), guard.frame if parting.branch else loop
    if loop or had_fewer_batches:
        return remedies.for_a_loop(parting, loop), guard.frame if guard and not had_fewer_batches else loop
    return [Fact("why_finished", finished)], None
