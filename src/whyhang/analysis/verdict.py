"""The verdict. Whether a job that is hung may be stopped is for `stopping.py` to say.

Each way to a verdict has a name, which `--debug` shows.
"""

import logging
from typing import NamedTuple

from whyhang.analysis.engine_verdicts import has_no_request, is_seen_to_serve, may_be_resumed, may_only_be_idle
from whyhang.analysis.live.graph import Graph, RootCause
from whyhang.analysis.live.graph.side_worlds import preference_for_a_world
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import is_left_hanging
from whyhang.analysis.live.states.unprobed import all_iterate
from whyhang.analysis.live.states.worlds import each_world
from whyhang.analysis.postmortem.last_lines import done_after_an_error, ended_well
from whyhang.analysis.postmortem.precedence import PostMortem
from whyhang.analysis.stillness import Worker
from whyhang.knowledge.events.job import ENDS_TRAINING, RECOVERED
from whyhang.model import Evidence, Kind, Stall, Verdict, WaitFlag

logger = logging.getLogger(__name__)

_VERDICT_OF_WHAT_IS_SHOWN: dict[str, Verdict] = {"wait": "hung", "end": "failed", "nothing": "unknown"}
_ORDER_AMONG_WORLDS: tuple[Verdict, ...] = ("healthy", "slow", "unknown", "hung", "failed")
"""The verdict that speaks for a job of several worlds comes first. An idle world may be waiting for one that works."""
_ATTACH_MARGIN_S = 0.25
"""What has been still throughout a watch reads as idle for about its length, so work must be this much more recent."""


class Judgement(NamedTuple):
    """A verdict, and what was learnt on the way to it."""

    verdict: Verdict
    rule: str
    """The name of the rule that gave the verdict."""
    post_mortem: PostMortem | None = None
    """Set where nobody is left waiting, so that the answer lies in how things ended."""
    is_of_a_stall: bool = False
    idle_for_s: float | None = None
    """The time since anything that the job waits for last worked."""
    works_within_s: float | None = None
    """In a slow job, whatever has worked this recently is at work."""
    worker: Worker | None = None
    """A thread that works in a hung job, or is all that keeps a job slow, though nothing is seen to wait for it."""

    @property
    def is_hung(self) -> bool:
        return self.verdict == "hung"

    @property
    def is_slow(self) -> bool:
        return self.verdict == "slow"


def judge_worlds(evidence: Evidence) -> tuple[Judgement, Graph, int]:
    """Return the judgement and the graph of the world that matters most, and the number of worlds."""
    graphs = [Graph(JobView(world)) for world in each_world(evidence)]
    judged = [(judge(graph), graph) for graph in graphs]
    if len(judged) > 1:
        judged.sort(key=lambda pair: _priority_among_worlds(*pair))
    judgement, graph = judged[0]
    logger.debug("verdict %s, by rule %s", judgement.verdict, judgement.rule)
    return judgement, graph, len(graphs)


def judge(graph: Graph) -> Judgement:
    """Return the judgement of one world."""
    job = graph.job
    if job.evidence_source.reported:
        return _judge_a_log(graph)

    ending = job.evidence.ending
    if ending is None or ending.signal or ending.stopped_by_whyhang:
        return _judge_a_capture(graph)
    if ending.status == 0:
        return Judgement("healthy", "exited_with_status_0")
    before_the_end = _judge_a_capture(graph)
    if before_the_end.is_hung:
        return before_the_end
    if job.timed_out:
        return Judgement("hung", "died_of_a_time_out", PostMortem(graph))
    return Judgement("failed", "exited_with_an_error", PostMortem(graph))


def _judge_a_log(graph: Graph) -> Judgement:
    log = graph.job.log
    post_mortem = PostMortem(graph)
    if graph.job.timed_out:
        return Judgement("hung", "log_has_a_time_out", post_mortem)

    best = post_mortem.best.signal.type
    verdict = _VERDICT_OF_WHAT_IS_SHOWN[best.shows]
    if (verdict == "unknown" or best.of_the_machine) and ended_well(log):
        return Judgement("healthy", "log_ends_well", post_mortem)
    if best is ENDS_TRAINING and log.of(RECOVERED):
        return Judgement("healthy", "log_shows_a_recovery", post_mortem)
    if verdict == "hung" and done_after_an_error(log):
        return Judgement("unknown", "log_says_done_after_a_wait", post_mortem)
    return Judgement(verdict, "shown_by_the_best_failure_signal", post_mortem)


def _judge_a_capture(graph: Graph) -> Judgement:
    """Judge the job as it was at one moment, seen live or in dumps."""
    job = graph.job
    stall = job.evidence.stall
    if stall is None and job.evidence_source.live:
        return Judgement("healthy", "no_stall")
    if job.is_blind:
        return Judgement("unknown", "no_stack_or_history", is_of_a_stall=True)
    if job.is_blurred:
        return Judgement("unknown", "dumps_of_different_moments", is_of_a_stall=True)
    if stall is not None:
        return _judge_a_stall(graph, stall)
    if job.log.time_outs or (graph.root_causes and graph.operations):
        return Judgement("hung", "dumps_show_a_wait", is_of_a_stall=True)
    return Judgement("unknown", "dumps_show_no_wait", is_of_a_stall=True)


def _judge_a_stall(graph: Graph, stall: Stall) -> Judgement:
    idle_s = graph.idle_for()
    awaited_work_goes_on = idle_s is not None and idle_s < lately_s(graph, stall)
    worker = _bystander_at_work(graph, stall)
    if worker and any(_may_wait_for_anything(root_cause) for root_cause in graph.root_causes):
        idle_s = worker.ago_s if idle_s is None else min(idle_s, worker.ago_s)

    judgement = _weigh_the_stall(graph, stall, idle_s)
    if judgement.verdict != "healthy" and graph.job.elsewhere:
        # A launcher's silence says nothing about its job.
        if has_run_out_of_time(stall):
            return Judgement("hung", "quiet_beyond_the_limit", is_of_a_stall=True)
        return Judgement("unknown", "job_is_on_other_nodes", is_of_a_stall=True)

    judgement = judgement._replace(is_of_a_stall=judgement.verdict != "healthy", idle_for_s=idle_s)
    if judgement.is_slow:
        return judgement._replace(
            works_within_s=lately_s(graph, stall), worker=None if awaited_work_goes_on else worker
        )
    if _is_being_torn_down(graph, stall, idle_s):
        return judgement._replace(post_mortem=PostMortem(graph))
    if judgement.is_hung:
        return judgement._replace(worker=worker)
    return judgement


def _weigh_the_stall(graph: Graph, stall: Stall, idle_s: float | None) -> Judgement:
    """Return the verdict and its rule. What is certain comes first, and then what only time can tell."""
    job = graph.job
    if graph.starts and all(start.wait.has(WaitFlag.RESTS_BY_DESIGN) for start in graph.starts):
        return Judgement("healthy", "notebook_awaits_a_cell")
    if has_no_request(graph):
        return Judgement("healthy", "engine_has_no_request")
    if graph.servers and graph.servers.timed_out_at_rest:
        return Judgement("hung", "server_timed_out_at_rest")
    if graph.servers and graph.servers.rest:
        return Judgement("healthy", "server_has_no_request")
    if graph.servers and graph.servers.keep_up(within_s=stall.quiet_for_s):
        return Judgement("healthy", "server_keeps_up")
    if is_seen_to_serve(graph):
        return Judgement("healthy", "engine_makes_steps")
    if doubt_ended_by := _what_ends_doubt(graph, stall):
        return Judgement("hung", doubt_ended_by)
    if has_run_out_of_time(stall):
        return Judgement("hung", "quiet_beyond_the_limit")
    if graph.servers and graph.servers.fail_for_a_dead_rank and stall.quiet_for_s >= stall.patience_s:
        return Judgement("hung", "server_needs_a_dead_rank")
    if not job.evidence_source.launched and (_all_advance(graph) or all_iterate(job.evidence.paces)):
        return Judgement("healthy", "every_rank_advances")

    if idle_s is None:
        return Judgement("unknown", "activity_not_known")
    waits_out_of_sight = any(_is_out_of_sight(graph, root_cause) for root_cause in graph.root_causes)
    if idle_s >= stall.patience_s and stall.quiet_for_s >= stall.patience_s:
        if waits_out_of_sight:
            return Judgement("unknown", "waits_for_ranks_out_of_sight")
        if graph.servers and graph.servers.seem_to_rest:
            return Judgement("unknown", "server_may_only_be_idle")
        if graph.servers and graph.servers.may_keep_up(within_s=stall.patience_s):
            return Judgement("unknown", "server_may_keep_up")
        if may_only_be_idle(graph):
            return Judgement("unknown", "engine_not_recognised")
        if may_be_resumed(graph):
            return Judgement("unknown", "engine_was_paused")
        return Judgement("hung", "idle_beyond_patience")
    if idle_s >= lately_s(graph, stall):
        return Judgement("unknown", "idle_within_patience")
    sees_a_root_cause = any(
        root_cause.nodes[0].kind not in (Kind.UNSEEN, Kind.SILENT) for root_cause in graph.root_causes
    )
    if waits_out_of_sight and not sees_a_root_cause:
        return Judgement("unknown", "waits_for_ranks_out_of_sight")
    return Judgement("slow", "worked_lately")


def _bystander_at_work(graph: Graph, stall: Stall) -> Worker | None:
    """Return a worker that the wait graph does not reach. The graph has weighed the others' work itself."""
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
    """Whether it polls, sleeps or waits for we know not what, so that any work in the job may be what it awaits."""
    return any(node.is_vague for node in root_cause.nodes)


def has_run_out_of_time(stall: Stall) -> bool:
    """Whether the stall has outlasted the user's limit on any stall, whatever the job is doing."""
    return stall.max_quiet_s is not None and stall.quiet_for_s >= stall.max_quiet_s


def is_beyond_doubt(graph: Graph, stall: Stall) -> bool:
    """Whether there is a proof, or the job's own time-out has ended the wait."""
    return _what_ends_doubt(graph, stall) is not None


def _what_ends_doubt(graph: Graph, stall: Stall) -> str | None:
    """Return the name of the rule by which the job is certainly hung, if there is one."""
    if _has_a_proof(graph):
        return "proof"
    if stall.timed_out:
        return "collective_timed_out"
    if is_left_hanging(graph.job):
        return "ranks_outlived_a_time_out"
    return None


def _has_a_proof(graph: Graph) -> bool:
    return any(root_cause.proven for root_cause in graph.root_causes)


def _is_out_of_sight(graph: Graph, root_cause: RootCause) -> bool:
    """Whether the root cause is a rank that may be at work where we cannot see it."""
    kind = root_cause.nodes[0].kind
    if kind is Kind.UNSEEN:
        return not graph.never_started(root_cause)
    return kind is Kind.SILENT and len(graph.job.ranks) < graph.job.world_size


def lately_s(graph: Graph, stall: Stall) -> float:
    """Return how recently a job must have worked to be slow. Between that and its patience, there is no telling."""
    span_s = min(stall.patience_s, stall.watched_for_s)
    if graph.job.evidence_source.launched:
        return span_s / 2
    return span_s - _ATTACH_MARGIN_S


def _all_advance(graph: Graph) -> bool:
    """Whether every rank gets through backward passes or collectives. Without counters, that is how training shows."""
    for start in graph.starts:
        activity = start.thread.activity if start.thread else None
        if activity is None or activity.advanced_ago_s is None:
            return False
    return bool(graph.starts)


def _is_being_torn_down(graph: Graph, stall: Stall, idle_s: float | None) -> bool:
    """Whether the capture came after a time-out: every rank has failed or ended, and none is stuck for good."""
    ranks = graph.job.ranks.values()
    if not any(rank.fatal_error for rank in ranks) or _has_a_proof(graph):
        return False
    all_are_over = all(rank.state == "exited" or rank.fatal_error for rank in ranks)
    return all_are_over and graph.job.timed_out and (idle_s or 0) < stall.patience_s


def _priority_among_worlds(judgement: Judgement, graph: Graph) -> tuple[bool, int, int, bool]:
    """Return the sort key of a world: a proven hang first, then by verdict, then one in which ranks wait."""
    root_causes = graph.root_causes if judgement.is_of_a_stall else []
    is_proven = judgement.is_hung and any(root_cause.proven for root_cause in root_causes)
    if root_causes:
        has_waiters = any(root_cause.waiters or root_cause.side_waiters for root_cause in root_causes)
    else:
        post_mortem = judgement.post_mortem or PostMortem(graph)
        has_waiters = bool(post_mortem.best.waiters)
    if graph.engines and not graph.engines.busy and not has_waiters:
        # A server that rests says nothing of its clients' world.
        return not is_proven, len(_ORDER_AMONG_WORLDS), 0, True
    beside = preference_for_a_world(graph) if root_causes else 0
    return not is_proven, _ORDER_AMONG_WORLDS.index(judgement.verdict), beside, not has_waiters
