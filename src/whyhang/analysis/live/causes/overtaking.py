"""Which of two ranks is further on in the program. One that is past a call which it has not made went round it."""

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.branches import guard_of, head_of, in_same_function, loops_around
from whyhang.analysis.live.causes.candidates import history_of
from whyhang.analysis.live.causes.cycles import Outlier
from whyhang.analysis.live.causes.habits import added_call
from whyhang.analysis.live.causes.positions import are_in_two_arms
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.knowledge.stacks import own_code, own_frame
from whyhang.model import Frame
from whyhang.model.states import TRANSFERS


def outlier_of_overtaken(job: JobView, node: Node) -> Outlier | None:
    """Return who is at fault for a collective on the host whose absent members are all past it.

    They skipped it, unless its waiters are no more than they are and have added a call.
    """
    operation = node.operation
    ahead = node.targets
    if operation is None or operation.op in TRANSFERS or operation.position.on_device or not ahead:
        return None
    behind = operation.waiters
    if not all(is_ahead(job, other, behind[0]) for other in ahead):
        return None
    history_behind = history_of(behind[0])
    history_ahead = history_of(ahead[0])
    if history_behind is None or history_ahead is None:
        return None
    if len(behind) > len(ahead):
        return Outlier(ranks_of(ahead), operation, is_past=True)

    if added := added_call(history_behind, history_ahead):
        guard = guard_of(job, added.stack, ahead[0].stack)
        if guard and guard.jumps and not guard.about_rank:  # The others jumped over it. Its makers chose nothing.
            return Outlier(ranks_of(ahead), operation, at=guard.head)
        return Outlier(ranks_of(behind), operation, at=own_frame(added.stack))
    used_to_make_it = site(operation.position.call) in map(site, history_ahead.calls)
    return Outlier(ranks_of(ahead), operation, is_past=True) if used_to_make_it else None


def is_ahead(job: JobView, one: Node, other: Node) -> bool | None:
    """Whether `one` is further on than `other`, by the counters of the loops that both are in and then by their lines.

    It is None where that does not tell.
    """
    for mine, theirs in zip(reversed(own_code(one.stack)), reversed(own_code(other.stack)), strict=False):
        if not in_same_function(mine, theirs) or not job.source(mine).text:
            return None
        for loop in reversed(loops_around(job, mine)):
            if loop not in job.source(theirs).blocks:
                continue
            my_iteration = _iteration(one, head_of(loop, mine))
            their_iteration = _iteration(other, head_of(loop, mine))
            if my_iteration is None or their_iteration is None:
                return None
            if my_iteration != their_iteration:
                return my_iteration > their_iteration
        if mine == theirs:
            continue
        if not job.source(theirs).text or are_in_two_arms(job, mine, theirs):
            return None
        return mine.line > theirs.line
    return None


def _iteration(node: Node, loop: Frame) -> int | None:
    return dict(node.thread.iterations).get(loop) if node.thread else None
