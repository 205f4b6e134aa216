"""A job that ended with an error: which rank failed first, and why."""

import signal

from whyhang.analysis.causes import words
from whyhang.analysis.causes.absence import describe_exit, died_waiting, exit_remedy, fatal_error, is_victim
from whyhang.analysis.job import Job
from whyhang.analysis.noticed import explain_abort, explain_error
from whyhang.model.diagnosis import Finding
from whyhang.model.evidence import Evidence
from whyhang.model.process import Process
from whyhang.model.ranks import name_ranks


def timed_out(evidence: Evidence) -> bool:
    """Whether the job died of a collective's own time-out."""
    return bool(evidence.stall and evidence.stall.timed_out) or any(map(_has_timed_out, evidence.processes))


def is_left_hanging(job: Job) -> bool:
    """A time-out has broken the launch that still runs. One that a job has got past says nothing of it now."""
    ranks = job.ranks.values()
    broken = [process for process in ranks if _has_timed_out(process) and not process.replaceable]
    survivors = [process for process in ranks if process.state != "exited" and not fatal_error(process)]
    # A later launch takes over the rank numbers of an earlier one, unless it is smaller.
    return bool({process.world_size for process in broken} & {process.world_size for process in survivors})


def _has_timed_out(process: Process) -> bool:
    return died_waiting(process) or any(p.timed_out for p in (process.history.pending if process.history else ()))


def lost_a_peer(evidence: Evidence) -> bool:
    """Whether the ranks that have died here all did so because of someone else."""
    dead = [p for p in evidence.processes if p.rank is not None and (fatal_error(p) or (p.exit and p.exit.status))]
    return any(map(fatal_error, dead)) and all(map(is_victim, dead))


def _was_aborted(process: Process) -> bool:
    """As NCCL's watchdog does to a rank that has lost a peer, leaving no Python error."""
    return not fatal_error(process) and process.exit is not None and process.exit.status == -signal.SIGABRT


def _failed_at(process: Process) -> float:
    error = fatal_error(process)
    return (error.time if error else None) or (process.exit.time if process.exit else None) or float("inf")


def explain_failure(job: Job) -> Finding:
    failed = [p for p in job.processes if fatal_error(p) or (p.exit and p.exit.status)]
    has_a_cause = job.silent_hosts or any(
        p.rank is not None and not is_victim(p) and not _was_aborted(p) for p in failed
    )
    victims = [process for process in failed if is_victim(process) or (has_a_cause and _was_aborted(process))]
    own = [process for process in failed if not (is_victim(process) or (has_a_cause and _was_aborted(process)))]
    ranked = [process for process in own if process.rank is not None]
    if not ranked and job.silent_hosts and len(job.ranks) >= job.world_size > 0:
        return _node_lost(job, victims)
    if not ranked and any(fatal_error(victim) and victim.rank is not None for victim in victims):
        # The others lost a peer that gave no error: it ended, by a signal or because it was done.
        gone = [p for p in job.ranks.values() if p.state == "exited" and not fatal_error(p) and p.exit]
        ranked = [p for p in gone if p.finished]
        if not ranked and len(gone) == 1 and (len(job.ranks) >= job.world_size or not is_victim(gone[0])):
            ranked = gone
    candidates = ranked or [process for process in own if fatal_error(process)] or own
    lost = tuple(sorted(p.rank for p in victims if p.rank is not None))
    if not candidates:
        return _nobody_first(job, victims)
    first = min(candidates, key=_failed_at)
    error = fatal_error(first)
    alike = [p for p in candidates if p.rank is not None and describe_exit(p) == describe_exit(first)]
    culprits = tuple(sorted(p.rank for p in (alike if error else [first]) if p.rank is not None))
    at = words.place_of(error.stack) if error else None
    evidence = [f"It was raised at {words.chain(job, error.stack)}."] if error else []
    lost = tuple(rank for rank in lost if rank not in culprits)
    evidence += _followed(lost)
    early = first.finished and not error and not (first.exit and first.exit.status)
    who = name_ranks(culprits) if culprits else "the job"
    finding = Finding(
        "uneven_work" if early else "rank_died",
        "likely" if error or early or len(candidates) == 1 else "possible",
        f"{words.sentence(who)} {'finished while the others still needed it' if early else describe_exit(first)}.",
        culprits,
        lost,
        at,
        evidence=tuple(evidence),
        next_steps=(
            "Give every rank the same number of steps, and end with a barrier." if early else exit_remedy(first),
        ),
        source=words.excerpt(job, at),
    )
    if culprits and job.world_size > 1 and _was_aborted(first) and not first.finished:
        return explain_abort(job, [p.rank for p in alike if p.rank is not None], finding)
    return explain_error(error, finding) if error and culprits and job.world_size > 1 else finding


def _followed(ranks: tuple[int, ...]) -> tuple[str, ...]:
    were = "was" if len(ranks) == 1 else "were"
    return (f"{words.sentence(name_ranks(ranks))} only failed, or {were} ended, after that.",) if ranks else ()


def _node_lost(job: Job, victims: list[Process]) -> Finding:
    culprits = tuple(sorted(rank for rank, process in job.ranks.items() if process.host in job.silent_hosts))
    names = words.clip(", ".join(sorted(map(str, job.silent_hosts))), 80)
    lost = tuple(sorted(p.rank for p in victims if p.rank is not None))
    return Finding(
        "rank_died",
        "likely",
        f"Node {names}, with {name_ranks(culprits)}, reported and then fell silent.",
        culprits,
        lost,
        evidence=_followed(lost),
        next_steps=(
            f"See whether {names} is up, and read its `dmesg` and the scheduler's log. If not, run without it.",
        ),
    )


def _nobody_first(job: Job, victims: list[Process]) -> Finding:
    status = job.evidence.ending.status if job.evidence.ending else None
    ended = "failed" if status is None else f"ended with status {status}" if status > 0 else f"got signal {-status}"
    errors = [f"{words.sentence(p.label)} {describe_exit(p)}." for p in victims if fatal_error(p)]
    step = "Read the job's own output, from the first error on" + (", on the other nodes too." if errors else ".")
    summary = f"The job {ended}, and no process seen here failed of its own accord."
    return Finding("unknown", "possible", summary, evidence=tuple(errors[:2]), next_steps=(step,))
