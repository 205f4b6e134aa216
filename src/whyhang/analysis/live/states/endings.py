"""How the processes that we watched have ended: by a failure of their own, or because of another's."""

import math
import signal
from collections.abc import Iterator, Sequence

from whyhang.analysis.event_log import FailureSignal, ranks_of
from whyhang.knowledge.errors import is_echo, is_time_out, lost_its_parent, may_follow_a_death, role_of
from whyhang.knowledge.faults import ABORTED, CRASHES, SENT_BY_LAUNCHERS
from whyhang.knowledge.reasons import failure_of, held_by_others, reason_in_nccl, reason_of
from whyhang.knowledge.stacks import has, place_of
from whyhang.model import Error, Event, Evidence, Fact, Job, Process, State

_RECEIVING_OBJECTS = (
    "all_gather_object", "broadcast_object_list", "gather_object", "recv_object_list", "scatter_object_list"
)  # fmt: skip
_KILLS = {-9: "sigkill", -7: "sigbus"}
_TOGETHER_S = 2.0
_TIDYING_S = 10.0
_MAX_FAULTS = 3


def failure(process: Process) -> Error | None:
    """The error that it went down with: what torch had told it of a peer, if anything, and else its own."""
    if not process.errors:
        return None
    caught = (error for error in process.errors if _left_with(process, error))
    own = process.fatal_error or max(caught, key=_first_seen, default=None)
    echoes = (error for error in process.errors if (own or process.status) and _was_told(process, error))
    first = min(echoes, key=_first_seen, default=None)
    return first if first and (own is None or first.chained or _first_seen(first) <= _first_seen(own)) else own


def _left_with(process: Process, error: Error) -> bool:
    """It caught the error, tidied up and exited with a status."""
    if process.exit is None or (process.status or 0) <= 0:
        return False
    is_last = (error.step or 0) >= (process.step or 0) and (process.exit.time or 0) - (error.time or 0) < _TIDYING_S
    return error.during == "leaving" or (is_last and error.count == 1 and error.thread == "MainThread")


def _was_told(process: Process, error: Error) -> bool:
    """No step has followed it, and no new group. A time-out can be got over, unlike the loss of a peer."""
    joined_at = process.rendezvous.joined_at if process.rendezvous else None
    if process.rank is None or (error.step or 0) < (process.step or 0) or (error.time or 0) < (joined_at or 0):
        return False
    return role_of(error) in ("peer", "network") or (is_echo(error) and bool(error.chained or error.during))


def _first_seen(error: Error) -> float:
    return error.since or error.time or 0


def on_its_way_out(job: Job, error: Error) -> bool:
    """It is held up in a `finally`, or at the end of a `with`: no handler has caught it."""
    source = job.source(error.caught_at)
    return bool(error.during and source.text) and all(block.kind != "except" for block in source.blocks)


def died_waiting(process: Process) -> bool:
    return is_time_out(failure(process))


def is_victim(process: Process) -> bool:
    """It ended only because another rank had, or because its launcher told it to."""
    if error := failure(process):
        return is_echo(error) or (process.rank is None and lost_its_parent(error))
    return process.status in SENT_BY_LAUNCHERS or process.status == 128 + signal.SIGTERM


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
    return any(map(failure, dead)) and all(map(is_victim, dead))


def advice(error: Error) -> Fact:
    if shares := held_by_others(error.message):
        return Fact("gpu_shared", number=shares[0], total=shares[1])
    return Fact(reason_of(error))


def raised(error: Error, ranks: Sequence[int], events: Sequence[Event] = ()) -> FailureSignal:
    """Ranks died of an error that is no echo, as we saw or as a log says."""
    kind = failure_of(error)
    facts = (Fact("raised", ranks, error=error, stack=error.stack, events=events), advice(error))
    c10d = "distributed/distributed_c10d.py"
    if kind.endswith(("_differs", "_mismatch")):
        return FailureSignal(kind, facts)
    if has(error.stack, c10d, *_RECEIVING_OBJECTS) and not has(error.stack, c10d, "_object_to_tensor"):
        return FailureSignal("died", (facts[0], Fact("received_object")), basis="inferred")
    return FailureSignal(kind, facts, ranks, "reported" if events else "observed", at=place_of(error.stack))


def nccl_failed(
    error: Error, ranks: Sequence[int], events: Sequence[Event] = (), more: Sequence[Event] = ()
) -> FailureSignal:
    """`more` are NCCL's own lines about it."""
    reason = reason_in_nccl(error)
    kind = "nccl_misused" if reason == "nccl_misused" else "nccl_error"
    facts = [Fact(kind, ranks, error=error, events=events), Fact("lines", events=more[-2:])]
    facts += [Fact("last_error", events=[event]) for event in more if event.kind == "nccl_last"][:1]
    return FailureSignal(kind, facts + [Fact("cuda_in_nccl")] * (reason == "cuda_in_nccl"))


def ended(status: int | None, ranks: Sequence[int], events: Sequence[Event] = ()) -> FailureSignal:
    """Ranks ended without an error."""
    kind = "killed" if (status or 0) < 0 else "exited"
    fact = Fact("ended", ranks, number=status, total=status if kind == "killed" else None, events=events)
    facts = (fact, Fact(_KILLS.get(status or 0, kind)))
    return FailureSignal(kind, facts, ranks, "reported" if events else "observed")


def death_of(process: Process, ranks: Sequence[int]) -> FailureSignal:
    error = failure(process)
    return raised(error, ranks) if error else ended(process.status, ranks)


def node_lost(job: Job) -> FailureSignal:
    ranks = sorted(rank for rank, process in job.ranks.items() if process.host in job.silent_hosts)
    return FailureSignal(
        "node_lost", [Fact("node_lost", ranks, names=sorted(map(str, job.silent_hosts)))], ranks, "observed"
    )


def of_processes(job: Job) -> Iterator[FailureSignal]:
    """For a job that has ended with an error."""
    # A tool without torch may have failed long ago, and to no harm.
    known = (p for p in job.processes if p.probed or p.rank is not None or not p.errors)
    failed = sorted((p for p in known if p.fatal_error or p.status), key=_failed_at)
    echoes = [(p, error) for p in failed if (error := failure(p)) and p.rank is not None and not _is_own(p)]
    own = [process for process in failed if _is_own(process)]
    aborted = [p for p in own if p.rank is not None and not failure(p) and p.status == ABORTED]
    ranked = [p for p in own if p.rank is not None and p not in aborted]
    if not any(map(_is_plain, ranked)) and (echoes or aborted) and (unwinding := _unwinding(job)):
        yield unwinding
    elif ranked:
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
        yield FailureSignal("finished_early", [Fact("finished_early", first), Fact("end_together")], first, "observed")
    for process, error in echoes[:2]:
        role, facts = role_of(error), [Fact("echo", states=[State("exited", process, rank=process.rank)])]
        kind = {"wait": "timed_out", "rendezvous": "join_failed"}.get(role, "lost_peer")
        failure_signal = FailureSignal(kind, [Fact(kind, [process.rank or 0], error=error)] * (kind == "join_failed"))
        failure_signal = nccl_failed(error, [process.rank or 0]) if role == "nccl" else failure_signal
        yield failure_signal._replace(facts=[*failure_signal.facts, *facts])
    ending = job.evidence.ending
    yield FailureSignal("job_failed", [Fact("job_failed", number=ending.status if ending else None)])


def _is_own(process: Process) -> bool:
    error = failure(process)
    return not is_victim(process) and not (error and process.rank is not None and role_of(error) == "nccl")


def _is_plain(process: Process) -> bool:
    """A bare exit status may be that of a handler for another rank's error."""
    return failure(process) is not None or process.status in CRASHES


def _failed_at(process: Process) -> float:
    error = failure(process)
    return (error and _first_seen(error)) or (process.exit.time if process.exit else None) or float("inf")


def _unwinding(job: Job) -> FailureSignal | None:
    """A rank that was tidying up after an error of its own, when it or its peers were ended."""
    found: list[tuple[Error, int]] = []
    for rank, process in job.ranks.items():
        told = min((_first_seen(e) for e in process.errors if _was_told(process, e)), default=float("inf"))
        own = (e for e in process.errors if role_of(e) == "own" and _first_seen(e) < told)
        found += ((error, rank) for error in own if error.during == "leaving" or on_its_way_out(job, error))
    first = min((error for error, _ in found), key=_first_seen, default=None)
    ranks = sorted({rank for error, rank in found if first and error.stack[:1] == first.stack[:1]})
    return raised(first, ranks) if first else None


def _first_death(job: Job, failed: list[Process]) -> FailureSignal:
    """With those that cannot have followed from it. `failed` are in the order of their deaths."""
    too_late = _failed_at(failed[0]) + _TOGETHER_S  # Launchers end those that outlive their TERM with KILL.
    failed = [p for p in failed if p.status != -signal.SIGKILL or failure(p) or not too_late < _failed_at(p) < math.inf]
    first = min(failed, key=lambda p: not (failure(p) or (p.status in CRASHES and p.rank is not None)))
    if (error := failure(first)) and may_follow_a_death(error):  # We learn of an exit up to a second late.
        gone = (p for p in failed if p.rank is not None and not failure(p))
        first = next((p for p in gone if _failed_at(p) < _failed_at(first) + _TOGETHER_S), first)
    alike: dict[object, list[Process]] = {}
    for process in (first, *failed):
        error = failure(process)
        alike.setdefault((error.type, error.message) if error else id(process), []).append(process)
    faults = [group for group in alike.values() if group[0] is first or _is_independent(group[0], first)]
    failure_signal, *more = (
        death_of(group[0], sorted({p.rank for p in group if p.rank is not None})) for group in faults
    )
    if more := [other for other in more if other.points_at and failure_signal.points_at]:
        ranks = sorted({rank for one in (failure_signal, *more) for rank in one.points_at})
        deaths = [one.facts[0] for one in (failure_signal, *more)][:_MAX_FAULTS]
        failure_signal = failure_signal._replace(facts=[*deaths, Fact("several_faults", ranks)], points_at=ranks)
    is_sure = _is_plain(first) or (len(failed) == 1 and len(job.ranks) >= job.world_size)
    return failure_signal if is_sure else failure_signal._replace(basis="inferred")


def _is_independent(process: Process, first: Process) -> bool:
    error, earlier = failure(process), failure(first)
    if process.rank is None or not _is_plain(process) or process.status == -signal.SIGKILL:
        return False
    if error and may_follow_a_death(error):  # Not if that rank had yet to go.
        return earlier is not None and _first_seen(error) <= (earlier.time or 0)
    return abs(_failed_at(process) - _failed_at(first)) < _TOGETHER_S
