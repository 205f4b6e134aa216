"""A job that ended with an error: which rank failed first, and why."""

import re

from whyhang.analysis.causes import words
from whyhang.analysis.causes.absence import describe_exit, exit_remedy, fatal_error
from whyhang.analysis.job import Job
from whyhang.model.diagnosis import Finding
from whyhang.model.evidence import Evidence
from whyhang.model.process import Process
from whyhang.model.ranks import name_ranks

_TIMED_OUT = re.compile(r"Timed out waiting|collective operation timeout|wait timeout after|Socket Timeout|clients joined"
                        r"|timed out after|Timed out after|failed to pass monitoredBarrier")  # fmt: skip
_LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Read error|remote process exited|ncclRemoteError|was aborted"
    r"|Failed to recv|Connection was likely closed|Application timeout caused pair closure|Socket closed"
)
_PASSED_ON = frozenset({"ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException"})
_SENT_BY_LAUNCHERS = frozenset({-15, -2, -1})


def timed_out(evidence: Evidence) -> bool:
    """Whether the job died of a collective's own time-out."""
    return bool(evidence.stall and evidence.stall.timed_out) or any(
        any(error.fate == "fatal" and _TIMED_OUT.search(error.message) for error in process.errors)
        or (process.history is not None and any(pending.timed_out for pending in process.history.pending))
        for process in evidence.processes
    )


def _is_victim(process: Process) -> bool:
    error = fatal_error(process)
    if error:
        return error.type in _PASSED_ON or bool(_LOST_A_PEER.search(error.message) or _TIMED_OUT.search(error.message))
    return process.exit is not None and process.exit.status in _SENT_BY_LAUNCHERS


def _failed_at(process: Process) -> float:
    error = fatal_error(process)
    return (error.time if error else None) or (process.exit.time if process.exit else None) or float("inf")


def explain_failure(job: Job) -> Finding:
    failed = [p for p in job.processes if fatal_error(p) or (p.exit and p.exit.status)]
    victims = [process for process in failed if _is_victim(process)]
    own = [process for process in failed if not _is_victim(process)]
    ranked = [process for process in own if process.rank is not None]
    if not ranked and any(fatal_error(victim) and victim.rank is not None for victim in victims):
        # The others lost a peer that gave no error: it ended, by a signal or because it was done.
        gone = [p for p in job.ranks.values() if p.state == "exited" and not fatal_error(p) and p.exit]
        ranked = [p for p in gone if p.finished] or (gone if len(gone) == 1 else [])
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
    if lost:
        evidence.append(f"{words.sentence(name_ranks(lost))} only failed, or were ended, after that.")
    early = first.finished and not error and not (first.exit and first.exit.status)
    who = name_ranks(culprits) if culprits else "the job"
    return Finding(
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


def _nobody_first(job: Job, victims: list[Process]) -> Finding:
    status = job.evidence.ending.status if job.evidence.ending else None
    ended = "failed" if status is None else f"ended with status {status}" if status > 0 else f"got signal {-status}"
    errors = [f"{words.sentence(p.label)} {describe_exit(p)}." for p in victims if fatal_error(p)]
    step = "Read the job's own output, from the first error on" + (", on the other nodes too." if errors else ".")
    summary = f"The job {ended}, and no process seen here failed of its own accord."
    return Finding("unknown", "possible", summary, evidence=tuple(errors[:2]), next_steps=(step,))
