"""Which evidence explains a job that has ended: what is left of it, or its last stall."""

from msgspec.structs import replace

from whyhang.analysis.failure import timed_out
from whyhang.model.evidence import Ending, Evidence

_LAUNCHER_DELAY_S = 60.0
"""A launcher may take this long to end the other ranks when one has failed."""


def deciding_evidence(remains: Evidence, ending: Ending, stall: Evidence | None, hung: bool) -> Evidence:
    evidence = remains
    if stall and ending.stopped_by_whyhang:
        evidence = stall
    elif stall and ending.signal:
        evidence = stall if ending.status or hung else remains
    elif stall and ending.status:
        if ended_in_a_time_out(stall, remains):
            evidence = marked_as_timed_out(stall)
        elif hung and not _was_failing(stall):
            evidence = stall
    return replace(evidence, ending=ending, recoveries=remains.recoveries)


def ended_in_a_time_out(stall: Evidence, remains: Evidence) -> bool:
    return timed_out(remains) or reached_its_time_out(stall, remains)


def reached_its_time_out(stall: Evidence, remains: Evidence) -> bool:
    """NCCL's watchdog aborts the process, which leaves no Python error."""
    since = (remains.taken_at or 0) - (stall.taken_at or 0)
    pending = (p for process in stall.processes if process.history for p in process.history.pending)
    return any(p.timeout_s and (p.age_s or 0) + since >= p.timeout_s for p in pending)


def _was_failing(stall: Evidence) -> bool:
    brief = stall.stall is not None and stall.stall.quiet_for_s < _LAUNCHER_DELAY_S
    return brief and any(process.exit and process.exit.status for process in stall.processes)


def marked_as_timed_out(evidence: Evidence) -> Evidence:
    """The operations that were open in this capture went on to reach their time-out."""
    return replace(evidence, stall=evidence.stall and replace(evidence.stall, timed_out=True))
