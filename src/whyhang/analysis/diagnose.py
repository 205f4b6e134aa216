"""From evidence to a conclusion. The verdict comes first, and decides which of two analyses explains it.

- A job that still runs, or that dumps show as it ran, gets the live analysis (`live/`): who waits for whom.
- A job that is over, or is known only from its logs, gets the post-mortem (`postmortem/`): its failure signals, in
  order of precedence.
"""

from collections.abc import Iterable

from whyhang.analysis import picture
from whyhang.analysis.blame import blame, warn
from whyhang.analysis.live.causes.naming import name_waits, with_worker
from whyhang.analysis.live.causes.resting_servers import notes_on_a_rest
from whyhang.analysis.live.causes.roles import evidence_without_roles
from whyhang.analysis.live.graph import Graph, Node
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.gpu_waits import may_be_spinning
from whyhang.analysis.live.states.worlds import each_world
from whyhang.analysis.other_incidents import with_other_incidents
from whyhang.analysis.postmortem.candidates import name_failure_signals
from whyhang.analysis.postmortem.gathering import signals_in_events
from whyhang.analysis.postmortem.gpu_faults import foreign_faults
from whyhang.analysis.postmortem.last_lines import done_after_an_error, ended_well, step_of_training
from whyhang.analysis.postmortem.precedence import PostMortem, rank_signals_of_a_running_job
from whyhang.analysis.stragglers import compare
from whyhang.analysis.verdict import Judgement, judge_worlds
from whyhang.analysis.wrong_pairing.explanation import name_wrong_pairing
from whyhang.knowledge.events.job import RECOVERED
from whyhang.knowledge.faults import WORKER_CRASHES
from whyhang.model import Conclusion, Evidence, Explanation, Fact, Kind, Process, State, StateGroup, WaitFlag

_MAX_RECOVERY_NOTES = 3
_MAX_FOREIGN_FAULT_NOTES = 2


def conclude(evidence: Evidence) -> Conclusion:
    """Return the verdict on a job and, unless it is healthy, the findings that explain it."""
    judgement, graph, world_count = judge_worlds(evidence)
    job = graph.job
    conclusion = Conclusion(
        verdict=judgement.verdict,
        job=job,
        evidence_source=job.evidence_source,
        step=_step_reached(job),
        comparison=compare(evidence.paces),
        warnings=warn(job, name_wrong_pairing(job)),
    )
    if judgement.verdict == "healthy":
        return conclusion._replace(notes=[*_notes_on_a_healthy_job(job), *notes_on_a_rest(graph)])

    judgement, graph = _past_roles(evidence, judgement, graph)
    if judgement.post_mortem:
        explanations, state_groups = _explain_post_mortem(graph, judgement.post_mortem)
    else:
        explanations, state_groups = _explain_live(graph, judgement)
    conclusion = conclusion._replace(
        explanations=with_other_incidents(job, explanations),
        state_groups=state_groups,
        notes=_notes_beside_findings(job, world_count),
    )
    if not judgement.is_of_a_stall or (graph.servers and graph.servers.timed_out_at_rest):
        return conclusion
    quiet_for_s = evidence.stall.quiet_for_s if evidence.stall else None
    return conclusion._replace(quiet_for_s=quiet_for_s, idle_for_s=judgement.idle_for_s)


def _past_roles(evidence: Evidence, judgement: Judgement, graph: Graph) -> tuple[Judgement, Graph]:
    """Return the job to explain: without the frames by which its ranks came to one loop, if that keeps its verdict."""
    alike = evidence_without_roles(graph.job, evidence)
    if alike is None:
        return judgement, graph
    other_judgement, other_graph, _ = judge_worlds(alike)
    return (other_judgement, other_graph) if other_judgement.verdict == judgement.verdict else (judgement, graph)


def _explain_live(graph: Graph, judgement: Judgement) -> tuple[list[Explanation], list[StateGroup]]:
    """Explain a job by the root causes of its wait graph. A failure signal can still say what lies behind one."""
    job = graph.job
    waits = name_waits(graph, judgement.works_within_s)
    if judgement.worker:
        waits = with_worker(waits, judgement.worker, judgement.is_slow)
    signals = name_failure_signals(graph, rank_signals_of_a_running_job(job))
    explanations = blame(job, waits, signals)
    if job.is_blind or job.is_blurred or job.elsewhere:
        return explanations, []
    return explanations, picture.of_waits(graph)


def _explain_post_mortem(graph: Graph, post_mortem: PostMortem) -> tuple[list[Explanation], list[StateGroup]]:
    """Explain a job by its failure signals alone."""
    explanations = blame(graph.job, waits=[], signals=name_failure_signals(graph, post_mortem.ranked))
    return explanations, picture.of_a_failure(graph, post_mortem.best, explanations[0].finding)


def _step_reached(job: JobView) -> int | None:
    """Return the step of the process that is furthest behind, or else the last one that the log names."""
    current = []
    stale = []
    for process in job.processes:
        if process.step and _may_have_unwritten_steps(job, process):
            stale.append(process.step - process.steps_ahead)
        elif process.step:
            current.append(process.step - process.steps_ahead)
    if current:
        return min(current)
    return max(stale) if stale else step_of_training(job.log)


def _may_have_unwritten_steps(job: JobView, process: Process) -> bool:
    """Whether a probe was stopped between two of the ticks on which it writes, so that its count may be too low."""
    if process.state == "stopped" or process.host in job.silent_hosts or process.status in WORKER_CRASHES:
        return True
    return any(thread.holds_gil and thread.syscall for thread in process.threads)


def _notes_on_a_healthy_job(job: JobView) -> list[Fact]:
    notes = _notes_on_recoveries(job)
    if not job.evidence_source.reported:
        return notes
    ending = ended_well(job.log)
    notes.append(Fact("ends_well", events=[ending]) if ending else Fact("advances"))
    faults = [signal for signal in signals_in_events(job.log) if signal.type.of_the_machine]
    faults.sort(key=lambda signal: signal.type.precedence)
    return notes + [fault.facts[0] for fault in faults]


def _notes_beside_findings(job: JobView, world_count: int) -> list[Fact]:
    notes = []
    if world_count > 1:
        notes.append(_note_on_worlds(job, world_count))
    notes += _notes_on_recoveries(job)
    if job.evidence_source.reported and (done := done_after_an_error(job.log)):
        notes.append(Fact("done_after_an_error", events=[done]))
    for event in foreign_faults(job.log)[:_MAX_FOREIGN_FAULT_NOTES]:
        notes.append(Fact("foreign_fault", events=[event]))
    return notes


def _notes_on_recoveries(job: JobView) -> list[Fact]:
    return [Fact(RECOVERED.name, events=[event]) for event in job.log.of(RECOVERED)[:_MAX_RECOVERY_NOTES]]


def _note_on_worlds(job: JobView, world_count: int) -> Fact:
    """Say which of several worlds the findings are about, by one of its processes."""
    for process in job.processes:
        if process.rank is not None:
            return Fact("worlds", states=[State(Kind.PROCESS, process)], number=world_count, total=process.world_size)
    return Fact("worlds", number=world_count)


def in_native_code(evidence: Evidence) -> list[Process]:
    """Return the processes whose native frames could say more than is known, those nearest a root cause first."""
    nodes: list[Node] = []
    for world in each_world(evidence):
        for root_cause in Graph(JobView(world)).root_causes:
            if not root_cause.proven:
                nodes += [*root_cause.nodes, *reversed(root_cause.path), *root_cause.waiters[:1]]
    return _living_pythons(node for node in nodes if _is_unclear(node))


def _is_unclear(node: Node) -> bool:
    return node.has(WaitFlag.MAY_BE_IN_TORCH) or (node.position is not None and node.position.on_device)


def possibly_spinning(evidence: Evidence) -> list[Process]:
    """Return the processes that the job waits for, and of which only native frames can tell if they work or wait."""
    nodes: list[Node] = []
    for world in each_world(evidence):
        graph = Graph(JobView(world))
        nodes += [node for node in graph.involved if may_be_spinning(graph.job, node)]
    return _living_pythons(nodes)


def _living_pythons(states: Iterable[State]) -> list[Process]:
    processes = {id(state.process): state.process for state in states if state.process}
    return [process for process in processes.values() if process.python and process.state == "alive"]
