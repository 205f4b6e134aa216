"""Whether a job may be stopped. A report can be retracted and a kill cannot, so the verdict alone is not enough."""

from typing import Literal

from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states.time_outs import has_yet_to_time_out
from whyhang.analysis.verdict import has_run_out_of_time, is_beyond_doubt, judge_worlds, lately_s
from whyhang.model import Evidence, Stall

Hold = Literal["no_proof", "time_out", "work_beside_a_proof", "work"]
"""What keeps a job from being stopped."""


def hold_on(evidence: Evidence) -> Hold | None:
    """Return what keeps a job from being stopped, or None if it may be. The stall has the patience for stopping."""
    stall = evidence.stall
    judgement, graph, _ = judge_worlds(evidence)
    if stall is None or not judgement.is_hung:
        return "no_proof"
    if has_run_out_of_time(stall):
        return None
    if not stall.timed_out and _awaits_a_time_out(graph, stall):
        return "time_out"
    if is_beyond_doubt(graph, stall):
        # Work elsewhere in the job delays the stop, but only until patience runs out.
        if stall.quiet_for_s < stall.patience_s and _has_work_under_way(graph, stall):
            return "work_beside_a_proof"
        return None
    if any(worker.ago_s < stall.patience_s for worker in graph.workers):
        return "work"
    return None


def _has_work_under_way(graph: Graph, stall: Stall) -> bool:
    """Whether anything has worked lately and can go on by itself."""
    return any(worker.may_go_on and worker.ago_s < lately_s(graph, stall) for worker in graph.workers)


def _awaits_a_time_out(graph: Graph, stall: Stall) -> bool:
    """Whether a thread is in a collective with a short time-out, which the job may mean to catch."""
    operations = [node.operation for node in graph.operations if node.operation]
    waiters = [waiter for operation in operations for waiter in operation.waiters]
    return any(has_yet_to_time_out(graph.job, waiter, stall) for waiter in waiters)
