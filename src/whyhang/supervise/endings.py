"""Which evidence explains a job that has ended: the capture after its end, or that of its last stall."""

from msgspec.structs import replace

from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import died_waiting, is_left_hanging, timed_out
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.serving.recognition import time_left_s
from whyhang.knowledge.stacks import name_of, own_stack
from whyhang.model import Ending, Evidence, Frame, Process

_LAUNCHER_DELAY_S = 60.0
"""A launcher may take this long to end the other ranks when one has failed."""
_SENDING_S = 1.0
"""An engine's time-out runs from when it sent a call, which is a little before its worker began it."""


def deciding_evidence(final_capture: Evidence, ending: Ending, *, stall: Evidence | None, hung: bool) -> Evidence:
    """Return the evidence to diagnose, with the ending. `hung` says that the stall was reported as a hang."""
    evidence = final_capture
    if stall and ending.stopped_by_whyhang:
        evidence = stall
    elif stall and ending.signal:
        if ending.status or hung:
            evidence = stall
    elif stall and ending.status:
        if ended_in_a_time_out(stall, final_capture):
            evidence = _marked_as_timed_out(stall)
        elif hung and not _was_failing(stall):
            evidence = stall
    return replace(evidence, ending=ending, recoveries=final_capture.recoveries)


def ended_in_a_time_out(stall: Evidence, final_capture: Evidence) -> bool:
    """Whether a wait that the stall's capture shows went on until its time-out."""
    if timed_out(final_capture) and not came_too_early(stall, final_capture):
        return True
    return reached_its_time_out(stall, final_capture)


def before_the_time_out(previous: Evidence, capture: Evidence) -> Evidence:
    """Return the evidence to diagnose when a capture shows ranks that died of waiting.

    They no longer show what they waited for, so the previous capture may stand in.
    """
    stand_in = replace(previous, stall=capture.stall)
    job = JobView(capture)
    if is_left_hanging(job):
        return _marked_as_timed_out(stand_in)
    if _has_new_python(previous, capture):
        return capture  # The job goes on without those that died.
    if previous.stall and previous.stall.timed_out:
        return _marked_as_timed_out(stand_in)
    if timed_out(previous):
        return capture
    patience_s = capture.stall.patience_s if capture.stall else 0
    if _seconds_between(previous, capture) < min(_LAUNCHER_DELAY_S, patience_s):
        return stand_in  # The launcher may yet end the job.
    lingers = any(rank.state != "exited" and died_waiting(rank) for rank in job.ranks.values())
    return _marked_as_timed_out(stand_in) if lingers else capture


def _has_new_python(previous: Evidence, capture: Evidence) -> bool:
    known = {process.pid for process in previous.processes}
    new = (process for process in capture.processes if process.pid not in known)
    return any(process.python and process.state == "alive" for process in new)


def _seconds_between(earlier: Evidence, later: Evidence) -> float:
    return (later.taken_at or 0) - (earlier.taken_at or 0)


def came_too_early(capture: Evidence, later: Evidence) -> bool:
    """Whether a capture was taken before the wait that a later one shows to have timed out.

    A short time-out can begin and pass between two captures. The earlier one then shows something else.
    """
    dead = [process for process in later.processes if died_waiting(process)]
    if not dead:
        return False
    dead_ranks = [process for process in dead if process.rank is not None]
    if dead_ranks:  # A launcher only repeats their error.
        dead = dead_ranks
    before = {process.pid: process for process in capture.processes}
    return not any(_may_have_been_waiting(before.get(process.pid), process) for process in dead)


def _may_have_been_waiting(before: Process | None, dead: Process) -> bool:
    """Whether a process, as it was before, may already have been in the wait that it died of."""
    if before is None:
        return False
    if before.fatal_error or before.uses_gpu or before.pending:
        return True  # A queued operation can time out on any later line.
    frames = [frame for thread in before.threads for frame in thread.stack]
    raised_at = own_stack(dead.fatal_error.stack) if dead.fatal_error else ()
    if not frames or not raised_at:
        return True
    return any(_location(frame) == _location(raised_at[0]) for frame in frames)


def _location(frame: Frame) -> object:
    """Return a key for where a frame is. A library's has no line: it waits on one line and raises on another."""
    line = None if package_of(frame.file) else frame.line
    return frame.basename, name_of(frame), line


def reached_its_time_out(stall: Evidence, later: Evidence) -> bool:
    """Whether, by the clock, an operation of the stall had timed out at the later capture.

    NCCL's watchdog aborts the process, which leaves no Python error to tell by.
    """
    since_s = _seconds_between(stall, later)
    return any(_times_out_within(process, since_s) for process in stall.processes)


def timed_out_before(capture: Evidence, now: float) -> bool:
    """Whether an operation of a capture has timed out by `now`, which is by `time.time`, if it went on until then."""
    since_s = now - (capture.taken_at or now)
    return any(_times_out_within(process, since_s) for process in capture.processes)


def timed_out_on_a_gpu(stall: Evidence, now: float) -> bool:
    """Whether an operation of a process that uses a GPU has timed out by `now`, which is by `time.time`."""
    since_s = now - (stall.taken_at or now)
    return any(process.uses_gpu and _times_out_within(process, since_s) for process in stall.processes)


def _times_out_within(process: Process, seconds: float) -> bool:
    left_s = time_left_s(process)
    if left_s is not None and left_s <= seconds + _SENDING_S:
        return True
    for operation in process.pending:
        age_s = (operation.age_s or 0) + seconds
        if operation.timeout_s and age_s >= operation.timeout_s:
            return True
    return False


def _was_failing(stall: Evidence) -> bool:
    """Whether the stall was only the time that a launcher took to end a job in which a process had failed."""
    is_brief = stall.stall is not None and stall.stall.quiet_for_s < _LAUNCHER_DELAY_S
    return is_brief and any(process.exit and process.exit.status for process in stall.processes)


def _marked_as_timed_out(evidence: Evidence) -> Evidence:
    """Record that the operations that were open in this capture went on to reach their time-out."""
    if evidence.stall is None:
        return evidence
    return replace(evidence, stall=replace(evidence.stall, timed_out=True))
