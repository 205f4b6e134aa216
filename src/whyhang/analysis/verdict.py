"""The verdict. Whether a job that is hung may be stopped is for `stopping.py` to say."""

from typing import NamedTuple

from whyhang.analysis.live.graph import Graph, Node, RootCause
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import is_left_hanging
from whyhang.analysis.live.states.unprobed import all_go_round
from whyhang.analysis.live.states.worlds import each_world
from whyhang.analysis.postmortem.last_lines import ended_well
from whyhang.analysis.stillness import Worker
from whyhang.knowledge.signs import OF_THE_MACHINE, SIGNS
from whyhang.model import Evidence, Stall, Verdict

_SHOWN: dict[str, Verdict] = {"wait": "hung", "end": "failed", "nothing": "unknown"}


class Judgement(NamedTuple):
    verdict: Verdict
    is_over: bool = False
    """Nobody is left waiting, so the answer lies in how things ended."""
    is_of_a_stall: bool = False
    idle_for_s: float | None = None
    works_within_s: float | None = None
    """For a slow job: whatever has worked this recently is at work."""
    worker: Worker | None = None
    """What works in a job that is hung, or is all that keeps it slow, though nothing is seen to wait for it."""

    @property
    def is_hung(self) -> bool:
        return self.verdict == "hung"

    @property
    def is_slow(self) -> bool:
        return self.verdict == "slow"


def judge_worlds(evidence: Evidence) -> tuple[Judgement, Graph, int]:
    """The judgement and the graph of the world that matters most, and how many worlds there are."""
    graphs = [Graph(JobView(world)) for world in each_world(evidence)]
    judged = [(judge(graph), graph) for graph in graphs]
    judgement, graph = min(judged, key=lambda pair: _urgency(*pair)) if judged[1:] else judged[0]
    return judgement, graph, len(graphs)


def judge(graph: Graph) -> Judgement:
    job, ending = graph.job, graph.job.evidence.ending
    if job.evidence_source.reported:
        return Judgement(_of_a_log(graph), is_over=True)
    by_itself = ending is not None and not ending.signal and not ending.stopped_by_whyhang
    if by_itself and ending and ending.status == 0:
        return Judgement("healthy")
    judgement = _of_a_moment(graph)
    if by_itself and judgement.verdict != "hung":
        return Judgement("hung" if job.timed_out else "failed", is_over=True)
    return judgement


def _of_a_log(graph: Graph) -> Verdict:
    log, origin = graph.job.log, graph.origins[0]
    verdict = _SHOWN[SIGNS[origin.failure_signal].shows]
    if graph.job.timed_out:
        return "hung"
    if ended_well(log) and (verdict == "unknown" or origin.failure_signal in OF_THE_MACHINE):
        return "healthy"
    return "healthy" if origin.failure_signal == "ends_training" and log.of("recovered") else verdict


def _of_a_moment(graph: Graph) -> Judgement:
    job, stall = graph.job, graph.job.evidence.stall
    if stall is None and job.evidence_source.live:
        return Judgement("healthy")
    if job.is_blind or job.is_blurred:
        return Judgement("unknown", is_of_a_stall=True)
    idle = graph.idle_for()
    if stall is None:
        waits = job.log.time_outs or (graph.root_causes and graph.operations)
        return Judgement("hung" if waits else "unknown", is_of_a_stall=True)
    worker = _bystander_at_work(graph, stall)
    is_awaited = idle is not None and idle < lately_s(graph, stall)
    if worker and any(map(_may_wait_for_anything, graph.root_causes)):
        idle = worker.ago_s if idle is None else min(idle, worker.ago_s)
    verdict = _of_a_stall(graph, stall, idle)
    if verdict != "healthy" and job.elsewhere:  # Its silence says nothing about the job.
        return Judgement("hung" if has_run_out_of_time(stall) else "unknown", False, True)
    if verdict == "slow":
        return Judgement(verdict, False, True, idle, lately_s(graph, stall), None if is_awaited else worker)
    is_over = _is_being_torn_down(graph, stall, idle)
    if verdict != "hung" or is_over:
        worker = None
    return Judgement(verdict, is_over, verdict != "healthy", idle, worker=worker)


def _bystander_at_work(graph: Graph, stall: Stall) -> Worker | None:
    """Of those that the graph does not reach. The others' work it has weighed itself."""
    workers = [worker for worker in graph.workers if worker.ago_s < stall.patience_s]
    if not workers:
        return None
    reached = {id(node.thread) for node in graph.involved if node.thread}
    reached |= {id(node.process) for node in graph.involved if node.process}
    for worker in workers:
        if id(worker.state.thread or worker.state.process) not in reached:
            return worker
    return None


def _may_wait_for_anything(root_cause: RootCause) -> bool:
    """It polls, sleeps or waits for we know not what, so any work in the job may be what it waits for."""
    return any(map(_is_vague, root_cause.nodes))


def _is_vague(node: Node) -> bool:
    if node.kind == "native":
        return not node.wait.variety
    if node.kind == "signal":
        return not node.wait.endless  # An event's or a queue's time-out serves as a sleep.
    return node.kind in ("poll", "unknown")


def has_run_out_of_time(stall: Stall) -> bool:
    return stall.max_quiet_s is not None and stall.quiet_for_s >= stall.max_quiet_s


def is_beyond_doubt(graph: Graph, stall: Stall) -> bool:
    """There is a proof, or the job's own time-out has ended the wait."""
    return any(root_cause.proven for root_cause in graph.root_causes) or stall.timed_out or is_left_hanging(graph.job)


def _of_a_stall(graph: Graph, stall: Stall, idle: float | None) -> Verdict:
    job = graph.job
    if graph.starts and all(root.wait.variety == "notebook" for root in graph.starts):
        return "healthy"
    if is_beyond_doubt(graph, stall) or has_run_out_of_time(stall):
        return "hung"
    if not job.evidence_source.launched and (_all_advance(graph) or all_go_round(job.evidence.paces)):
        return "healthy"
    out_of_sight = any(_is_out_of_sight(graph, root_cause) for root_cause in graph.root_causes)
    seen = [root_cause for root_cause in graph.root_causes if root_cause.nodes[0].kind not in ("unseen", "silent")]
    if idle is not None and idle >= stall.patience_s and stall.quiet_for_s >= stall.patience_s:
        return "unknown" if out_of_sight else "hung"
    works = idle is not None and idle < lately_s(graph, stall)
    return "slow" if works and (seen or not out_of_sight) else "unknown"


def _is_out_of_sight(graph: Graph, root_cause: RootCause) -> bool:
    job, kind = graph.job, root_cause.nodes[0].kind
    return (
        not graph.never_started(root_cause)
        if kind == "unseen"
        else kind == "silent" and len(job.ranks) < job.world_size
    )


def lately_s(graph: Graph, stall: Stall) -> float:
    """A job is slow if it worked this recently. Between that and its patience, there is no telling yet."""
    span = min(stall.patience_s, stall.watched_for_s)
    return span / 2 if graph.job.evidence_source.launched else span - 0.25


def _all_advance(graph: Graph) -> bool:
    """Without counters, training shows as every rank getting through backward passes or collectives."""
    activities = [root.thread.activity if root.thread else None for root in graph.starts]
    return bool(activities) and all(a is not None and a.advanced_ago_s is not None for a in activities)


def _is_being_torn_down(graph: Graph, stall: Stall, idle: float | None) -> bool:
    """The capture came after a time-out: every rank has failed or ended, and what is left is not stuck for good."""
    ranks = graph.job.ranks.values()
    if not any(rank.fatal_error for rank in ranks) or any(root_cause.proven for root_cause in graph.root_causes):
        return False
    is_over = all(rank.state == "exited" or rank.fatal_error for rank in ranks)
    return is_over and graph.job.timed_out and (idle or 0) < stall.patience_s


def _urgency(judgement: Judgement, graph: Graph) -> tuple[bool, int, bool]:
    """Of one world among several. Short of a proof, a world that is idle may be waiting for one that works."""
    root_causes = graph.root_causes if judgement.is_of_a_stall else []
    proven = judgement.verdict == "hung" and any(root_cause.proven for root_cause in root_causes)
    order = ("healthy", "slow", "unknown", "hung", "failed").index(judgement.verdict)
    return not proven, order, not any(root_cause.waiters for root_cause in root_causes or graph.origins)
