"""The verdict. It is the only thing, with the user's policy, that may stop a job."""

from msgspec.structs import replace

from whyhang.analysis.causes.absence import is_never_started
from whyhang.analysis.causes.blind import explain_blindly, is_blind
from whyhang.analysis.causes.machine import other_faults
from whyhang.analysis.causes.streams import BLURRED
from whyhang.analysis.differences import between_ranks
from whyhang.analysis.elsewhere import waits_elsewhere
from whyhang.analysis.failure import explain_failure, is_left_hanging, timed_out
from whyhang.analysis.findings import find
from whyhang.analysis.graph import Graph
from whyhang.analysis.job import Job
from whyhang.analysis.parties import fold
from whyhang.analysis.worlds import each_world
from whyhang.model.diagnosis import Diagnosis, Finding, Verdict
from whyhang.model.evidence import Evidence, Stall


def find_causes(evidence: Evidence) -> tuple[Finding, ...]:
    """What holds the job up, supposing that it is stuck."""
    return find(Graph(Job(evidence)))


def diagnose(evidence: Evidence) -> Diagnosis:
    if evidence.source == "logs":
        from whyhang.analysis.causes.logged import diagnose_logs

        return diagnose_logs(evidence)
    worlds = each_world(evidence)
    if len(worlds) == 1:
        return _of_one_world(worlds[0])
    diagnosis, world = min(((_of_one_world(world), world) for world in worlds), key=lambda pair: _urgency(pair[0]))
    ranks = [process for process in world.processes if process.rank is not None]
    note = f"This job has {len(worlds)} separate worlds. The ranks named here are of the one that process"
    note += f" {ranks[0].pid} is in, of size {ranks[0].world_size}."
    return diagnosis if diagnosis.verdict == "healthy" else replace(diagnosis, notes=(note, *diagnosis.notes))


def _urgency(diagnosis: Diagnosis) -> tuple[bool, int, bool]:
    """Short of a proof, a world that is idle may be waiting for one that works."""
    best = diagnosis.findings[0] if diagnosis.findings else None
    proven = diagnosis.verdict == "hung" and best is not None and best.confidence == "proven"
    order = ("healthy", "slow", "unknown", "hung", "failed").index(diagnosis.verdict)
    return not proven, order, not (best and best.waiting_ranks)


def _of_one_world(evidence: Evidence) -> Diagnosis:
    job, stall, ending = Job(evidence), evidence.stall, evidence.ending
    steps = [process.step for process in evidence.processes if process.step]
    base = Diagnosis("healthy", gaps=evidence.gaps, step=min(steps, default=None), recoveries=evidence.recoveries)
    if ending and ending.status == 0 and not ending.signal and not ending.stopped_by_whyhang:
        return replace(base, gaps=())
    diagnosis = _of_a_stall(job, base) if stall or not evidence.live else base
    if ending and not ending.signal and not ending.stopped_by_whyhang and diagnosis.verdict != "hung":
        verdict: Verdict = "hung" if timed_out(evidence) else "failed"
        diagnosis = replace(base, verdict=verdict, findings=(explain_failure(job),))
    return diagnosis if diagnosis.verdict == "healthy" else replace(diagnosis, notes=_notes(job))


def _notes(job: Job) -> tuple[str, ...]:
    return (*between_ranks(job.evidence), *other_faults(job.evidence))


def _of_a_stall(job: Job, base: Diagnosis) -> Diagnosis:
    if job.evidence.source == "dumps" and job.frontier.is_blurred:
        return replace(base, verdict="unknown", findings=(BLURRED,))
    graph, stall = Graph(job), job.evidence.stall
    if stall and is_blind(job):
        return replace(base, verdict="unknown", findings=(explain_blindly(job),), quiet_for_s=stall.quiet_for_s)
    idle = graph.idle_for()
    if stall is None:
        verdict: Verdict = "hung" if graph.bottoms and graph.operations else "unknown"
    else:
        verdict = _verdict(graph, stall, idle)
    if verdict == "healthy":
        return base
    if stall and (elsewhere := waits_elsewhere(job)):
        verdict = "hung" if stall.quiet_for_s >= (stall.max_quiet_s or float("inf")) else "unknown"
        return replace(base, verdict=verdict, findings=(elsewhere,), quiet_for_s=stall.quiet_for_s)
    findings = find(graph, _lately(job, stall) if stall and verdict == "slow" else None) or (_nothing_seen(job),)
    quiet = stall.quiet_for_s if stall else None
    return replace(base, verdict=verdict, findings=findings, quiet_for_s=quiet, idle_for_s=idle, parties=fold(graph))


def _nothing_seen(job: Job) -> Finding:
    step = "Start the job under `whyhang run`"
    if job.evidence.source == "run":
        step = "Read the end of its log, and `py-spy dump --native` of its processes while it is stuck"
    elif not job.evidence.live:
        step += ", or run `whyhang attach` while it is stuck"
    summary = "Nothing in this evidence shows what the job is waiting for."
    return Finding("unknown", "possible", summary, next_steps=(f"{step}.",))


def _verdict(graph: Graph, stall: Stall, idle: float | None) -> Verdict:
    job = graph.job
    if any(bottom.proven for bottom in graph.bottoms):
        return "hung"
    if stall.max_quiet_s is not None and stall.quiet_for_s >= stall.max_quiet_s:
        return "hung"
    if stall.timed_out or is_left_hanging(job):
        return "hung"
    if job.evidence.source == "attach" and _all_advance(graph):
        return "healthy"
    out_of_sight = any(
        (bottom.nodes[0].kind == "unseen" and not is_never_started(job, bottom))
        or (bottom.nodes[0].kind == "silent" and len(job.ranks) < job.world_size)
        for bottom in graph.bottoms
    )
    seen = [bottom for bottom in graph.bottoms if bottom.nodes[0].kind not in ("unseen", "silent")]
    if idle is not None and idle >= stall.patience_s and stall.quiet_for_s >= stall.patience_s:
        return "unknown" if out_of_sight else "hung"
    works = idle is not None and idle < _lately(job, stall)
    return "slow" if works and (seen or not out_of_sight) else "unknown"


def _lately(job: Job, stall: Stall) -> float:
    """A job is slow if it worked this recently. Between that and its patience, there is no telling yet."""
    span = min(stall.patience_s, stall.watched_for_s)
    return span - 0.25 if job.evidence.source == "attach" else span / 2


def _all_advance(graph: Graph) -> bool:
    """Without counters, training shows as every rank getting through backward passes or collectives."""
    activities = [root.thread.activity if root.thread else None for root in graph.roots]
    return bool(activities) and all(a is not None and a.advanced_ago_s is not None for a in activities)
