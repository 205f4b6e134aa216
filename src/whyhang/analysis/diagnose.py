"""The one path from evidence to a conclusion: states, graph, causes, blame and verdict."""

from collections.abc import Iterable

from whyhang.analysis.blame import blame
from whyhang.analysis.live.causes.naming import name_failure_signals, name_waits, with_worker
from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.gpu_waits import may_be_spinning
from whyhang.analysis.live.states.worlds import each_world
from whyhang.analysis.picture import aftermath, fold
from whyhang.analysis.postmortem.aftermath import origins
from whyhang.analysis.postmortem.last_lines import ended_well
from whyhang.analysis.postmortem.machine import foreign_faults
from whyhang.analysis.stragglers import compare
from whyhang.analysis.verdict import Judgement, judge_worlds
from whyhang.knowledge.signs import OF_THE_MACHINE
from whyhang.model import Conclusion, Evidence, Fact, Process, State

_UNCLEAR = frozenset({"native", "unknown", "device", "gil"})


def conclude(evidence: Evidence) -> Conclusion:
    judgement, graph, worlds = judge_worlds(evidence)
    job, stall = graph.job, evidence.stall
    logged = (event.number("step") for event in reversed(job.log.of("progress")))
    steps = (process.step - process.steps_ahead for process in job.processes if process.step)
    step = min(steps, default=next((n for n in logged if n is not None), None))
    conclusion = Conclusion(judgement.verdict, job, job.evidence_source, step, notes=_notes(graph, judgement, worlds))
    conclusion = conclusion._replace(comparison=compare(evidence.paces))
    if judgement.verdict == "healthy":
        return conclusion
    waits = [] if judgement.is_over else name_waits(graph, judgement.works_within_s)
    if judgement.worker:
        waits = with_worker(waits, judgement.worker, judgement.is_slow)
    failure_signals = name_failure_signals(
        graph, graph.origins if judgement.is_over else origins(job, (), is_over=False)
    )
    conclusion = conclusion._replace(explanations=blame(waits, failure_signals))
    state_groups = [] if judgement.is_over or job.is_blind or job.is_blurred or job.elsewhere else fold(graph)
    if not state_groups and judgement.is_over:
        state_groups = aftermath(graph, conclusion.explanations[0].finding)
    if not judgement.is_of_a_stall:
        return conclusion._replace(state_groups=state_groups)
    quiet = stall.quiet_for_s if stall else None
    return conclusion._replace(quiet_for_s=quiet, idle_for_s=judgement.idle_for_s, state_groups=state_groups)


def in_native_code(evidence: Evidence) -> list[Process]:
    """The processes whose native frames could say more than is known, the deepest first."""
    root_causes = [b for world in each_world(evidence) for b in Graph(JobView(world)).root_causes if not b.proven]
    nodes = [
        node
        for root_cause in root_causes
        for node in (*root_cause.nodes, *root_cause.path[::-1], *root_cause.waiters[:1])
    ]
    return _living_pythons(n for n in nodes if n.kind in _UNCLEAR or (n.position and n.position.on_device))


def possibly_spinning(evidence: Evidence) -> list[Process]:
    """The processes that the job waits for, and of which only native frames can tell whether they work or wait."""
    graphs = [Graph(JobView(world)) for world in each_world(evidence)]
    return _living_pythons(node for graph in graphs for node in graph.involved if may_be_spinning(graph.job, node))


def _living_pythons(states: Iterable[State]) -> list[Process]:
    processes = {id(state.process): state.process for state in states if state.process}
    return [process for process in processes.values() if process.python and process.state == "alive"]


def _notes(graph: Graph, judgement: Judgement, worlds: int) -> list[Fact]:
    job, log = graph.job, graph.job.log
    notes = [Fact("recovered", events=[event]) for event in log.of("recovered")[:3]]
    if judgement.verdict != "healthy":
        first = [State("process", process) for process in job.processes if process.rank is not None][:1]
        size = first[0].process.world_size if first and first[0].process else None
        notes[:0] = [Fact("worlds", states=first, number=worlds, total=size)] * (worlds > 1)
        return notes + [Fact("foreign_fault", events=[event]) for event in foreign_faults(log)[:2]]
    if not job.evidence_source.reported:
        return notes
    ending, faults = (
        ended_well(log),
        (failure_signal for failure_signal in job.failure_signals(False) if failure_signal.kind in OF_THE_MACHINE),
    )
    return [*notes, Fact("ends_well", events=[ending]) if ending else Fact("advances"), *(s.facts[0] for s in faults)]
