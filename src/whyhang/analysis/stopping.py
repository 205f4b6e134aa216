"""Whether a job may be stopped. A report can be retracted and a kill cannot, so the verdict alone is not enough."""

from typing import Literal

from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states.time_outs import has_yet_to_time_out
from whyhang.analysis.verdict import has_run_out_of_time, is_beyond_doubt, judge_worlds, lately_s
from whyhang.model import Evidence, Stall

Hold = Literal["no_proof", "time_out", "work_beside_a_proof", "work"]
"""What keeps a job from being stopped."""


def hold_on(evidence: Evidence) -> Hold | None:
    """None if the job may be stopped. The stall's patience is the one that stopping takes."""
    stall = evidence.stall
    judgement, graph, _ = judge_worlds(evidence)
    if stall is None or not judgement.is_hung:
        return "no_proof"
    if has_run_out_of_time(stall):
        return None
    if not stall.timed_out and _awaits_a_time_out(graph, stall):
        return "time_out"
    if is_beyond_doubt(graph, stall):
        works = any(worker.may_go_on and worker.ago_s < lately_s(graph, stall) for worker in graph.workers)
        return "work_beside_a_proof" if works and stall.quiet_for_s < stall.patience_s else None
    works = any(worker.ago_s < stall.patience_s for worker in graph.workers)
    return "work" if works else None


def _awaits_a_time_out(graph: Graph, stall: Stall) -> bool:
    operations = [node.operation for node in graph.operations if node.operation]
    waiters = [waiter for operation in operations for waiter in operation.waiters]
    return any(has_yet_to_time_out(graph.job, waiter, stall) for waiter in waiters)
