"""What any finding says of an inference engine: its long work, the requests that wait, and their way down."""

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.graph import Graph, RootCause
from whyhang.analysis.live.states import ranks_of
from whyhang.knowledge import waits
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.serving.recognition import phase_of
from whyhang.model import Fact, Kind, Process, State
from whyhang.model.serving import Requests


def with_requests(graph: Graph, root_cause: RootCause, candidate: Candidate) -> Candidate:
    """Add what long work an engine is at, how many requests wait, and by which way they come to the root cause."""
    if not graph.engines:
        return candidate
    summary, *details = candidate.facts
    facts = [*_with_its_phase(summary, root_cause), *details, *_requests(graph), *_way_down(graph)]
    if graph.engines.schedulers and not graph.engines.busy and root_cause.nodes[0].kind is not Kind.AT_REST:
        facts.append(Fact("engine_has_nothing"))
    return candidate._replace(facts=facts)


def _with_its_phase(summary: Fact, root_cause: RootCause) -> list[Fact]:
    if summary.kind not in ("working", "busy", "blocked"):
        return [summary]
    for node in reversed(root_cause.path):
        if node.kind is not Kind.ENGINE and (doing := phase_of(node.stack)):
            is_its_subject = list(summary.states) == [node] and len(summary.ranks) <= 1
            return [summary, Fact("engine_phase", states=[] if is_its_subject else [node], names=[doing])]
    return [summary]


def _requests(graph: Graph) -> list[Fact]:
    """Return how many requests wait, as the front ends count them, or else as the schedulers do."""
    counts = [process.serving for process in graph.job.processes if process.serving and process.state != "exited"]
    accepted = [serving.accepted for serving in counts if serving.accepted and serving.accepted.count]
    held: list[Requests] = accepted or [serving.scheduled for serving in counts if serving.scheduled]
    number = sum(requests.count for requests in held)
    if not number:
        return []
    held += [serving.scheduled for serving in counts if serving.scheduled]  # A script keeps no times.
    oldest_s = max((requests.oldest_s for requests in held if requests.oldest_s is not None), default=None)
    return [Fact("requests_wait", number=number, total=oldest_s)]


def _way_down(graph: Graph) -> list[Fact]:
    """Return one fact with each step from a client to the workers."""
    engines = graph.engines
    scheduler = next((node for node in engines.schedulers if node in engines.busy), None)
    if scheduler is None or scheduler.process is None or phase_of(scheduler.stack):
        return []
    steps = []
    for client in engines.clients[:1]:
        is_in_the_users_code = client.frame is not None and package_of(client.frame.file) is None
        steps.append(Fact("from_a_client", states=[client], at=client.frame if is_in_the_users_code else None))
    for front_end in engines.front_ends[:1]:
        if not any(front_end is node.process for node in (scheduler, *engines.clients[:1])):
            steps.append(Fact("through_a_front_end", states=[State(Kind.PROCESS, front_end)]))
    steps.append(Fact("through_a_scheduler", states=[State(Kind.PROCESS, scheduler.process, rank=scheduler.rank)]))
    if scheduler.wait.type is waits.WORKERS_ANSWER and (ranks := ranks_of(scheduler.leads)):
        steps.append(Fact("to_the_workers", ranks, names=_open_calls([node.process for node in scheduler.leads])))
    return [Fact("way_of_a_request", parts=steps)] if len(steps) > 1 else []


def _open_calls(workers: list[Process | None]) -> list[str]:
    counts = [worker.serving for worker in workers if worker and worker.serving]
    return list(dict.fromkeys(serving.call for serving in counts if serving.is_in_call and serving.call))
