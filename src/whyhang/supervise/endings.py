"""Which evidence explains a job that has ended: what is left of it, or its last stall."""

from msgspec.structs import replace

from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import died_waiting, is_left_hanging, timed_out
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import name_of, own_stack
from whyhang.model import Ending, Evidence, Frame, Process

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
    return (timed_out(remains) and not came_too_early(stall, remains)) or reached_its_time_out(stall, remains)


def before_the_time_out(previous: Evidence, capture: Evidence) -> Evidence:
    """Ranks that died of waiting no longer show what they waited for, so the capture before stands in."""
    kept, job = replace(previous, stall=capture.stall), JobView(capture)
    if is_left_hanging(job):
        return marked_as_timed_out(kept)
    known = {process.pid for process in previous.processes}
    if any(p.python and p.state == "alive" and p.pid not in known for p in capture.processes):
        return capture  # The job goes on without those that died.
    if previous.stall and previous.stall.timed_out:
        return marked_as_timed_out(kept)
    if timed_out(previous):
        return capture
    time_to_end = min(_LAUNCHER_DELAY_S, capture.stall.patience_s if capture.stall else 0)
    if (capture.taken_at or 0) - (previous.taken_at or 0) < time_to_end:
        return kept
    lingers = any(rank.state != "exited" and died_waiting(rank) for rank in job.ranks.values())
    return marked_as_timed_out(kept) if lingers else capture


def came_too_early(capture: Evidence, later: Evidence) -> bool:
    """A short time-out can begin and pass between two captures. The earlier one then shows something else."""
    dead = [process for process in later.processes if died_waiting(process)]
    dead = [process for process in dead if process.rank is not None] or dead  # A launcher only repeats the error.
    before = {process.pid: process for process in capture.processes}
    return bool(dead) and not any(_may_have_been_waiting(before.get(process.pid), process) for process in dead)


def _may_have_been_waiting(before: Process | None, dead: Process) -> bool:
    if before is None:
        return False
    if before.fatal_error or before.uses_gpu or before.pending:
        return True  # A queued operation can time out on any later line.
    frames = [frame for thread in before.threads for frame in thread.stack]
    error = dead.fatal_error
    raised = own_stack(error.stack) if error else ()
    return not frames or not raised or _place(raised[0]) in map(_place, frames)


def _place(frame: Frame) -> tuple[str, str, int | None]:
    """A library waits on one line of a function and raises on another."""
    return frame.basename, name_of(frame), None if package_of(frame.file) else frame.line


def reached_its_time_out(stall: Evidence, remains: Evidence) -> bool:
    """NCCL's watchdog aborts the process, which leaves no Python error."""
    since_s = (remains.taken_at or 0) - (stall.taken_at or 0)
    return any(_times_out_within(process, since_s) for process in stall.processes)


def timed_out_on_a_gpu(stall: Evidence, now: float) -> bool:
    since_s = now - (stall.taken_at or now)
    return any(process.uses_gpu and _times_out_within(process, since_s) for process in stall.processes)


def _times_out_within(process: Process, seconds: float) -> bool:
    return any(one.timeout_s and (one.age_s or 0) + seconds >= one.timeout_s for one in process.pending)


def _was_failing(stall: Evidence) -> bool:
    brief = stall.stall is not None and stall.stall.quiet_for_s < _LAUNCHER_DELAY_S
    return brief and any(process.exit and process.exit.status for process in stall.processes)


def marked_as_timed_out(evidence: Evidence) -> Evidence:
    """The operations that were open in this capture went on to reach their time-out."""
    return replace(evidence, stall=evidence.stall and replace(evidence.stall, timed_out=True))
