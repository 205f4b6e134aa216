"""Ranks that are waited for and are not running: dead, suspended, never started, or out of sight."""

from whyhang.analysis.live.causes.branches import guard_of, later_break, loop_left
from whyhang.analysis.live.causes.candidates import Candidate, call_site, held_up, others_than, waiting
from whyhang.analysis.live.causes.groups import settings_that_differ
from whyhang.analysis.live.graph import Graph, RootCause
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.analysis.live.states.endings import death_of, failure, is_victim, node_lost
from whyhang.analysis.postmortem.aborts import explain_abort
from whyhang.knowledge.faults import ABORTED
from whyhang.knowledge.signs import SIGNS
from whyhang.knowledge.stacks import stack_of
from whyhang.model import Cause, Fact


def explain_absence(graph: Graph, root_cause: RootCause) -> Candidate:
    """The nodes of `bottom` are all of one kind."""
    job, kind, ranks = graph.job, root_cause.nodes[0].kind, ranks_of(root_cause.nodes)
    at = call_site(root_cause.waiters[0] if root_cause.waiters else root_cause.path[0])
    candidate = Candidate("rank_died", [*held_up(root_cause, ranks), *waiting(root_cause.waiters)], ranks, stuck_at=at)
    if kind == "exited":
        return _exited(job, root_cause, candidate)
    if kind == "stopped":
        return _stopped(root_cause, candidate)
    if kind == "silent" and len(job.ranks) >= job.world_size:
        return candidate._replace(facts=[*node_lost(job).facts, *candidate.facts])
    if kind == "unseen" and graph.never_started(root_cause):
        return _never_started(job, candidate)
    if kind == "unseen" and not job.evidence_source.live and len(ranks) * 2 <= job.world_size:
        return candidate._replace(
            cause="rank_stuck", facts=[Fact("no_record", ranks), *candidate.facts], basis="inferred"
        )
    return Candidate(
        "unknown", [Fact("out_of_sight", ranks), *waiting(root_cause.waiters)], stuck_at=at, basis="inferred"
    )


def _exited(job: JobView, root_cause: RootCause, candidate: Candidate) -> Candidate:
    node, process = root_cause.nodes[0], root_cause.nodes[0].process
    assert process
    if are_victims(job, root_cause):
        facts = [Fact("ended_later", candidate.suspects, states=[node]), *waiting(root_cause.waiters)]
        return Candidate("unknown", facts, stuck_at=candidate.stuck_at, basis="inferred")
    if process.finished and not process.status and not process.fatal_error:
        return finished_early(job, root_cause, candidate)
    death = death_of(process, candidate.suspects)
    first = death.facts[0] if process.rank is not None else death.facts[0]._replace(ranks=(), states=[node])
    cause = "uneven_work" if process.status == 0 else SIGNS[death.kind].cause
    facts = [first, *candidate.facts, *death.facts[1:], Fact("end_the_others")]
    candidate = Candidate(cause, facts, death.points_at, death.at, candidate.stuck_at, death.basis)
    if process.status == ABORTED and process.rank is not None and not failure(process):
        return explain_abort(job, death._replace(states=root_cause.nodes), candidate)
    return candidate


def are_victims(job: JobView, root_cause: RootCause) -> bool:
    """Exited ranks that lost a peer, or that were ended when another rank, or their whole node, was."""
    gone = [
        node.process for node in root_cause.nodes if node.kind == "exited" and node.process and node.rank is not None
    ]
    if not gone or not job.evidence_source.live or not all(map(is_victim, gone)):
        return False
    exited = [process for process in job.ranks.values() if process.state == "exited"]
    beside_victims = {p.host for p in gone} <= {p.host for p in exited if failure(p)}
    lost_out_of_sight = beside_victims and (bool(job.silent_hosts) or len(job.ranks) < job.world_size)
    return all(map(failure, gone)) or lost_out_of_sight or not all(map(is_victim, exited))


def are_dying_victims(root_cause: RootCause) -> bool:
    """Ranks that have raised a time-out or lost a peer, and are still shutting down."""
    living = [node.process for node in root_cause.path[:1] if node.process and node.process.state == "alive"]
    return any(process.rank is not None and process.fatal_error and is_victim(process) for process in living)


def finished_early(job: JobView, root_cause: RootCause, candidate: Candidate) -> Candidate:
    stack = stack_of(root_cause.waiters[0]) if root_cause.waiters else ()
    guard, loop = guard_of(job, stack, ()), loop_left(job, stack, (), None)
    sides = (side[0] for side in (candidate.suspects, others_than(root_cause.waiters, candidate.suspects)) if side)
    steps = [Fact("made", [r], number=job.ranks[r].step) for r in sides if r in job.ranks and job.ranks[r].step]
    facts = [
        Fact("finished_early", candidate.suspects),
        *[Fact("steps", parts=steps)] * (len(steps) > 1),
        *candidate.facts,
    ]
    facts += [Fact("stop_together", block=guard.block if guard else None), *later_break(job, stack, loop)]
    return candidate._replace(cause="uneven_work", facts=facts, went_wrong_at=guard.frame if guard else loop)


def _stopped(root_cause: RootCause, candidate: Candidate) -> Candidate:
    node = root_cause.nodes[0]
    ranks = candidate.suspects if node.process and node.process.rank is not None else ()
    facts = [Fact("stopped", ranks, states=root_cause.nodes, stack=node.stack), *candidate.facts]
    cause: Cause = "dataloader" if any(above.kind == "loader" for above in root_cause.path) else "rank_stopped"
    stuck_at = root_cause.path[0].frame if root_cause.path[0] is not node else candidate.stuck_at
    return Candidate(
        cause, facts, candidate.suspects, node.frame if node.frame != candidate.stuck_at else None, stuck_at
    )


def _never_started(job: JobView, candidate: Candidate) -> Candidate:
    outlier, differences = settings_that_differ(job)
    numbers = [process.rank for process in job.processes if process.rank is not None and process.state != "exited"]
    twice = sorted({rank for rank in numbers if numbers.count(rank) > 1})
    first = Fact("never_started", candidate.suspects, twice, number=len(job.ranks), total=job.world_size)
    return candidate._replace(
        cause="rendezvous", facts=[first, *differences, *candidate.facts], suspects=outlier or candidate.suspects
    )
