"""From the bottoms of the wait graph to clues: which cause names each."""

from collections.abc import Hashable, Sequence

from whyhang.analysis.live.causes.absence import are_dying_victims, are_victims, explain_absence
from whyhang.analysis.live.causes.actors import explain_idle_actors, left_idle
from whyhang.analysis.live.causes.candidates import Candidate, blameless, others_than, waiting
from whyhang.analysis.live.causes.errors import with_errors
from whyhang.analysis.live.causes.groups import explain_operations
from whyhang.analysis.live.causes.keys import all_wait_for_keys, explain_keys
from whyhang.analysis.live.causes.streams import explain_idle
from whyhang.analysis.live.causes.threads import explain_threads
from whyhang.analysis.live.graph import Graph, RootCause
from whyhang.analysis.live.states import FailureSignal, JobView, ranks_of
from whyhang.analysis.live.states.endings import is_victim
from whyhang.analysis.postmortem.aborts import explain_abort
from whyhang.analysis.postmortem.allocations import with_failed_allocations
from whyhang.analysis.postmortem.comparisons import launched
from whyhang.analysis.postmortem.machine import host_tables
from whyhang.analysis.postmortem.silence import explain_lost_peer, explain_time_out
from whyhang.analysis.postmortem.unclear import explain_blindly, explain_stacks
from whyhang.analysis.stillness import Worker
from whyhang.knowledge.native_frames import VARIETIES
from whyhang.knowledge.signs import SIGNS, SYMPTOMS
from whyhang.knowledge.stacks import own_code
from whyhang.model import Fact

_MAX_NAMED = 16
_ABSENT = frozenset({"exited", "stopped", "silent", "unseen"})


def name_waits(graph: Graph, works_within_s: float | None) -> list[Candidate]:
    """With `works_within_s`, a bottom that has worked more recently than that is described as working."""
    job = graph.job
    if job.is_blind:
        return [explain_blindly(job)]
    if obstacle := "blurred" if job.is_blurred else job.elsewhere:
        return [Candidate("unknown", [Fact(obstacle)], basis="inferred")]
    alike = _alike(
        [root_cause for root_cause in graph.root_causes if not are_dying_victims(root_cause)] or graph.root_causes
    )
    ranked = sorted(
        [root_causes for root_causes in alike if not are_victims(job, root_causes[0])] or alike, key=_weakness
    )
    candidates = []
    for root_causes in ranked[:_MAX_NAMED]:
        idle = graph.idle_for(node for root_cause in root_causes[:8] for node in root_cause.path)
        working = works_within_s is not None and idle is not None and idle < works_within_s
        is_lead = _weakness(root_causes)[1:3] > _weakness(ranked[0])[1:3] and not root_causes[0].proven
        is_aside = working != (works_within_s is not None)
        candidates.append(_name(graph, root_causes, working)._replace(is_lead=is_lead, is_aside=is_aside))
    return candidates or [Candidate("unknown", [Fact("nothing_seen")], basis="inferred")]


def with_worker(candidates: list[Candidate], worker: Worker, is_slow: bool) -> list[Candidate]:
    """Name what works though nothing is seen to wait for it. Where that keeps the job slow, nobody is to blame."""
    if not is_slow:
        return [
            candidate._replace(facts=[*candidate.facts, Fact("works_aside", states=[worker.state])])
            for candidate in candidates
        ]
    first = candidates[0]
    facts = [first.facts[0], Fact("may_be_awaited", states=[worker.state])]
    involved = (*first.involved, *first.suspects)
    return [first._replace(facts=facts, suspects=(), involved=involved, basis="inferred")]


def name_failure_signals(graph: Graph, origins: Sequence[RootCause]) -> list[Candidate]:
    return [
        _name(graph, root_causes, False)._replace(failure_signal=root_causes[0].failure_signal)
        for root_causes in _alike(origins)[:_MAX_NAMED]
    ]


def _alike(root_causes: Sequence[RootCause]) -> list[list[RootCause]]:
    alike: dict[Hashable, list[RootCause]] = {}
    for root_cause in root_causes:
        alike.setdefault((root_cause.failure_signal, _likeness(root_cause)), []).append(root_cause)
    return list(alike.values())


def _likeness(root_cause: RootCause) -> Hashable:
    node = root_cause.nodes[0]
    if node.kind == "unseen":
        return node.kind
    if node.kind in _ABSENT:
        gone = node.process
        return node.kind, gone and (gone.status, gone.finished, is_victim(gone))
    if node.operation and not node.targets:
        return node.operation.op in ("send", "recv"), bool(node.operation.finished_by)
    if root_cause.operations or node.failure_signal:
        return id(root_cause)
    return tuple((node.kind, own_code(node.stack)[:1]) for node in (root_cause.path[0], *root_cause.nodes))


def _weakness(root_causes: list[RootCause]) -> tuple[bool, bool, bool, int]:
    waiters = max(len(root_cause.waiters) for root_cause in root_causes)
    is_vague = all(node.kind in ("poll", "store", "unseen", "idle_actor") for node in root_causes[0].nodes)
    return not root_causes[0].proven, waiters == 0, is_vague, -waiters


def _name(graph: Graph, root_causes: list[RootCause], working: bool) -> Candidate:
    job, first = graph.job, root_causes[0]
    waiters = list(dict.fromkeys(waiter for root_cause in root_causes for waiter in root_cause.waiters))
    root_cause = RootCause(first.nodes, first.path, waiters, all(other.proven for other in root_causes))
    together = RootCause([other.nodes[0] for other in root_causes], first.path, waiters, root_cause.proven)
    node, alike = first.nodes[0], tuple[int, ...]()
    if node.failure_signal:
        candidate = _name_failure_signal(job, root_cause, node.failure_signal)
        hints = (
            failure_signal.facts[0]
            for failure_signal in host_tables(job.log)
            if failure_signal.kind != first.failure_signal and first.failure_signal in SYMPTOMS
        )
        candidate = candidate._replace(
            facts=[*candidate.facts, *(Fact("also", parts=[h], events=h.events[:1]) for h in hints)]
        )
    elif node.kind in _ABSENT:
        candidate = explain_absence(graph, together)
    elif first.operations and not node.targets:
        candidate = explain_operations(job, together)
        if (
            working
            and candidate.cause in ("transport", "rank_stuck", "unknown")
            and node.operation
            and node.operation.group
        ):
            candidate = candidate._replace(
                facts=[Fact("still_running"), *waiting(waiters), Fact("gpus", states=waiters)]
            )
    elif not job.evidence_source.live and not first.operations and not node.stack:
        candidate = explain_idle(job, together)
    elif node.kind == "store" and all_wait_for_keys(graph) and not working:
        candidate = explain_keys(graph)
    elif left_idle(first) and not working:
        candidate = explain_idle_actors(root_cause)
    elif first.threads or not first.operations:
        candidate = explain_threads(graph, root_cause, working)
        alike = ranks_of(node for other in root_causes for node in (*other.nodes, *other.path[:1]))
    elif working:  # Ranks are not sampled at one instant, so those of a job that moves may be seen anywhere.
        candidate = blameless(root_cause, "unknown", "lately_moving")
    else:
        candidate = explain_operations(job, root_cause)
        alike = ranks_of(w for b in root_causes for n in b.operations if n.operation for w in n.operation.waiters)
    if root_causes[1:] and candidate.suspects and (others := sorted(set(alike) - set(candidate.suspects))):
        candidate = _with_others(candidate, others)
    involved, facts = (*candidate.involved, *ranks_of(waiters)), [*candidate.facts, *_read_natively(root_cause)]
    candidate = candidate._replace(involved=involved, facts=facts, proven=root_cause.proven)
    if first.failure_signal and not node.failure_signal:
        candidate = _as_reported(job, root_cause, candidate)
    if job.evidence_source.reported:
        candidate = with_failed_allocations(job.log, candidate)
    if (
        (working or first.failure_signal == "blocked")
        and len(candidate.suspects) > 1
        and not others_than(waiters, candidate.suspects)
    ):
        # Nobody waits for anybody.
        return candidate._replace(suspects=(), involved=()) if len(candidate.suspects) >= job.world_size else candidate
    return candidate if working else with_errors(job, root_cause, candidate)


def _read_natively(root_cause: RootCause) -> list[Fact]:
    """For threads in collectives. The others' waits are already named by these frames."""
    read = {node.wait.variety: node for node in root_cause.waiters[::-1] if node.wait.variety in VARIETIES}
    return [Fact("native_wait", states=[node]) for node in read.values()]


def _with_others(candidate: Candidate, others: list[int]) -> Candidate:
    everyone, first = [*candidate.suspects, *others], candidate.facts[0]
    if first.kind == "working" and first.ranks:
        return candidate._replace(suspects=everyone, facts=[first._replace(ranks=everyone), *candidate.facts[1:]])
    return candidate._replace(suspects=everyone, facts=[*candidate.facts, Fact("same_for", others)])


def _name_failure_signal(job: JobView, root_cause: RootCause, failure_signal: FailureSignal) -> Candidate:
    if failure_signal.kind == "timed_out":
        return explain_time_out(job, failure_signal)
    if failure_signal.kind == "lost_peer":
        return explain_lost_peer(job, failure_signal)
    if failure_signal.kind.startswith("stacks_"):
        return explain_stacks(job, failure_signal)
    meaning, followers = SIGNS[failure_signal.kind], others_than(root_cause.waiters, failure_signal.points_at)
    followed = bool(followers and failure_signal.points_at and meaning.shows == "end")
    facts = [*failure_signal.facts, *[Fact("followed", followers)] * followed, *waiting(root_cause.waiters)]
    basis = failure_signal.basis if meaning.firm else "inferred"
    candidate = Candidate(
        meaning.cause, facts, failure_signal.points_at, failure_signal.at, None, basis, failure_signal.waiting
    )
    return (
        explain_abort(job, failure_signal, candidate)
        if failure_signal.kind == "aborted" and job.world_size > 1
        else candidate
    )


def _as_reported(job: JobView, root_cause: RootCause, candidate: Candidate) -> Candidate:
    """A wait that a log shows: with its lines, and no surer than a log can be."""
    if root_cause.nodes[0].thread:
        return candidate
    named, timed_out = candidate.suspects, bool(job.log.of("timeout"))
    outnumbered = len(set(candidate.involved) - set(named)) >= 2 * len(named) and not job.log.of("folded")
    few = timed_out and candidate.divergence and not outnumbered
    shown = (job.ranks[rank].history for rank in (*named[:1], *sorted(candidate.involved)) if rank in job.ranks)
    quotes = [quote for history in shown if history and (quote := (history.pending or history.groups)[0].quote)]
    facts = [
        *candidate.facts,
        *(() if timed_out else launched(job.log, candidate.divergence)),
        Fact("counted", quotes=quotes),
    ]
    # Without a time-out, a rank that is behind may only have written its log later.
    is_sure = candidate.cause == "collective_mismatch" or (timed_out and candidate.cause == "rank_stuck")
    return candidate._replace(
        facts=facts, suspects=() if few else named, basis=candidate.basis if is_sure else "inferred"
    )
