"""How the processes that we watched have ended: by a failure of their own, or because of another's."""

from collections.abc import Iterator, Sequence

from whyhang.analysis.states.log import Sign, ranks_of
from whyhang.knowledge.errors import failure_of, is_echo, is_time_out, lost_its_parent, role_of
from whyhang.knowledge.faults import ABORTED, CRASHES, SENT_BY_LAUNCHERS
from whyhang.knowledge.stacks import has, place_of
from whyhang.model import Error, Event, Evidence, Fact, Job, Process, State

_RECEIVING_OBJECTS = (
    "all_gather_object", "broadcast_object_list", "gather_object", "recv_object_list", "scatter_object_list"
)  # fmt: skip
_KILLS = {-9: "sigkill", -7: "sigbus"}


def died_waiting(process: Process) -> bool:
    return is_time_out(process.fatal_error)


def is_victim(process: Process) -> bool:
    """It ended only because another rank had, or because its launcher told it to."""
    if error := process.fatal_error:
        return is_echo(error) or (process.rank is None and lost_its_parent(error))
    return process.status in SENT_BY_LAUNCHERS


def timed_out(evidence: Evidence) -> bool:
    """Whether the job died of a collective's own time-out."""
    return bool(evidence.stall and evidence.stall.timed_out) or any(map(_has_timed_out, evidence.processes))


def is_left_hanging(job: Job) -> bool:
    """A time-out has broken the launch that still runs. One that a job has got past says nothing of it now."""
    ranks = job.ranks.values()
    broken = [process for process in ranks if _has_timed_out(process) and not process.replaceable]
    survivors = [process for process in ranks if process.state != "exited" and not process.fatal_error]
    # A later launch takes over the rank numbers of an earlier one, unless it is smaller.
    return bool({process.world_size for process in broken} & {process.world_size for process in survivors})


def _has_timed_out(process: Process) -> bool:
    return died_waiting(process) or any(p.timed_out for p in process.pending)


def lost_a_peer(evidence: Evidence) -> bool:
    """Whether the ranks that have died here all did so because of someone else."""
    dead = [p for p in evidence.processes if p.rank is not None and (p.fatal_error or p.status)]
    return any(process.fatal_error for process in dead) and all(map(is_victim, dead))


def raised(error: Error, ranks: Sequence[int], events: Sequence[Event] = ()) -> Sign:
    """Ranks died of an error that is no echo, as we saw or as a log says."""
    kind = failure_of(error)
    facts = (Fact("raised", ranks, error=error, stack=error.stack, events=events), Fact(kind))
    c10d = "distributed/distributed_c10d.py"
    if kind.endswith(("_differs", "_mismatch")):
        return Sign(kind, facts)
    if has(error.stack, c10d, *_RECEIVING_OBJECTS) and not has(error.stack, c10d, "_object_to_tensor"):
        return Sign("died", (facts[0], Fact("received_object")), basis="inferred")
    return Sign(kind, facts, ranks, "reported" if events else "observed", at=place_of(error.stack))


def ended(status: int | None, ranks: Sequence[int], events: Sequence[Event] = ()) -> Sign:
    """Ranks ended without an error."""
    kind = "killed" if (status or 0) < 0 else "exited"
    fact = Fact("ended", ranks, number=status, total=status if kind == "killed" else None, events=events)
    facts = (fact, Fact(_KILLS.get(status or 0, kind)))
    return Sign(kind, facts, ranks, "reported" if events else "observed")


def death_of(process: Process, ranks: Sequence[int]) -> Sign:
    return raised(process.fatal_error, ranks) if process.fatal_error else ended(process.status, ranks)


def node_lost(job: Job) -> Sign:
    ranks = sorted(rank for rank, process in job.ranks.items() if process.host in job.silent_hosts)
    return Sign("node_lost", [Fact("node_lost", ranks, names=sorted(map(str, job.silent_hosts)))], ranks, "observed")


def of_processes(job: Job) -> Iterator[Sign]:
    """For a job that has ended with an error."""
    failed = sorted((p for p in job.processes if p.fatal_error or p.status), key=_failed_at)
    echoes = [(p, p.fatal_error) for p in failed if p.fatal_error and p.rank is not None and not _is_own(p)]
    own = [process for process in failed if _is_own(process)]
    aborted = [p for p in own if p.rank is not None and not p.fatal_error and p.status == ABORTED]
    if ranked := [p for p in own if p.rank is not None and p not in aborted]:
        yield _first_death(job, ranked)
    elif own and not aborted and not echoes:
        yield _first_death(job, own)
    elif job.silent_hosts and len(job.ranks) >= job.world_size > 0:
        yield node_lost(job)
    elif aborted:
        states = [State("exited", process, rank=process.rank) for process in aborted]
        yield death_of(aborted[0], ranks_of(states[:1]))._replace(kind="aborted", states=states)
    elif echoes and (early := [r for r, p in job.ranks.items() if p.finished and p.exit and not p.fatal_error]):
        first = [min(early, key=lambda rank: _failed_at(job.ranks[rank]))]
        yield Sign("finished_early", [Fact("finished_early", first), Fact("end_together")], first, "observed")
    for process, error in echoes[:2]:
        role, facts = role_of(error), [Fact("echo", states=[State("exited", process, rank=process.rank)])]
        kind = {"wait": "timed_out", "rendezvous": "join_failed", "nccl": "nccl_error"}.get(role, "lost_peer")
        if kind in ("join_failed", "nccl_error"):
            facts.insert(0, Fact(kind, [process.rank or 0], error=error))
        yield Sign(kind, facts)
    ending = job.evidence.ending
    yield Sign("job_failed", [Fact("job_failed", number=ending.status if ending else None)])


def _is_own(process: Process) -> bool:
    error = process.fatal_error
    return not is_victim(process) and not (error and process.rank is not None and role_of(error) == "nccl")


def _failed_at(process: Process) -> float:
    error = process.fatal_error
    return (error.time if error else None) or (process.exit.time if process.exit else None) or float("inf")


def _first_death(job: Job, failed: list[Process]) -> Sign:
    """A bare exit status may be that of a handler for another rank's error, unless nobody else can have had one."""
    first = min(failed, key=lambda p: not (p.fatal_error or (p.status in CRASHES and p.rank is not None)))
    errors = [(p.fatal_error.type, p.fatal_error.message) if p.fatal_error else id(p) for p in (first, *failed)]
    alike = [p.rank for p, error in zip(failed, errors[1:], strict=True) if error == errors[0] and p.rank is not None]
    sign = death_of(first, sorted(set(alike)))
    is_sure = first.fatal_error or first.status in CRASHES or (len(failed) == 1 and len(job.ranks) >= job.world_size)
    return sign if is_sure else sign._replace(basis="inferred")
