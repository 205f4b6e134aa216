"""The errors and the bad endings anywhere in a job, and which of them a report must show. Both analyses ask that."""

import collections
import signal
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from whyhang.analysis.live.states.endings import failure, first_seen, is_victim
from whyhang.knowledge.errors import lost_its_parent, role_of
from whyhang.knowledge.reasons import is_out_of_memory
from whyhang.knowledge.stacks import place_of
from whyhang.model import Error, Job, Kind, Process, State

BEFORE_THE_STALL_S = 10.0
"""How long before a stall an error can be and still have caused it. The job may first finish what it had at hand."""
_NOTICING_S = 2.0
"""How long after a job's last progress its stall may be said to begin: counters are written and read in ticks."""
_OFTEN = 3
"""A job that has gone on after one error this many times has often got over it."""


class Incident(NamedTuple):
    """An error in some process, or a process that ended badly without one."""

    process: Process
    error: Error | None = None
    was_read: bool = False
    """Whether the process's parent ran it as a subprocess and has read its status, and so is not waiting for it."""

    @property
    def time(self) -> float | None:
        if self.error:
            return self.error.time
        return self.process.exit.time if self.process.exit else None

    @property
    def has_ended_its_process(self) -> bool:
        """Whether its process is gone, and it is the last thing that is known to have gone wrong there."""
        if self.process.state != "exited":
            return False
        return self.error is None or self.error is _last_error(self.process)

    @property
    def key(self) -> Hashable:
        """A value that is equal for the same error, or the same ending, in different processes."""
        if self.error:
            return key_of(self.error)
        return self.process.status, self.process.command[:1]

    def state(self, job: Job) -> State:
        """Return its process, in the form by which a report names one."""
        return State(Kind.PROCESS, self.process, rank=job.rank_of(self.process))


def key_of(error: Error) -> Hashable:
    """Return an error's type and line."""
    return error.type, place_of(error.stack)


def incidents_of(job: Job) -> list[Incident]:
    """Return the job's incidents of any age, without those that echo another or that it has often got over."""
    found = [incident for process in job.processes for incident in _incidents_in(job, process)]
    stall_began = _stall_began(job)
    earlier = collections.Counter(
        (job.rank_of(incident.process), incident.key) for incident in found if not is_recent(job, incident)
    )
    kept = []
    for incident in found:
        was_in_other_processes = earlier[job.rank_of(incident.process), incident.key] >= _OFTEN
        if not was_in_other_processes and not _is_routine(incident.error, stall_began):
            kept.append(incident)
    return kept


def _incidents_in(job: Job, process: Process) -> Iterator[Incident]:
    parent = job.find(process.host, process.parent)
    siblings = parent.failed_children if parent else ()
    was_read = any(child.pid == process.pid and child.program for child in siblings)
    for error in process.errors:
        if role_of(error) == "own" and not (process.rank is None and lost_its_parent(error)):
            yield Incident(process, error, was_read)
    if _ended_badly(process):
        yield Incident(process, was_read=was_read)

    for child in process.failed_children:
        if job.find(process.host, child.pid) is None:
            unlisted = Process(
                host=process.host,
                pid=child.pid,
                parent=process.pid,
                command=(child.program,) if child.program else (),
                python=not child.program,
                state="exited",
                exit=child.exit,
            )
            if _ended_badly(unlisted):
                yield Incident(unlisted, was_read=bool(child.program))


def _ended_badly(process: Process) -> bool:
    """Whether a process has failed and left no error. One that lost its reader, or was told to end, has not."""
    if process.state != "exited" or not process.status or process.status == -signal.SIGPIPE:
        return False
    return failure(process) is None and not is_victim(process)


def _last_error(process: Process) -> Error | None:
    """Return the error that a process went down with, or else the failed allocation after which it left quietly."""
    if process.status or process.fatal_error:
        return failure(process)
    return max(filter(is_out_of_memory, process.errors), key=first_seen, default=None)


def _is_routine(error: Error | None, stall_began: float | None) -> bool:
    """Whether the job has often got over an error. One that a loop has retried ever since the stall began is news."""
    if error is None or error.count <= _OFTEN:
        return False
    if error.survived >= _OFTEN or error.often_since is None:
        return True
    return stall_began is not None and error.often_since < stall_began - _NOTICING_S


def _stall_began(job: Job) -> float | None:
    """Return the time of the job's last progress. For a job that ended with no stall, that of its first death."""
    evidence = job.evidence
    if evidence.taken_at is None:
        return None
    if evidence.stall:
        return evidence.taken_at - evidence.stall.quiet_for_s
    exit_times = (process.exit.time for process in job.ranks.values() if process.exit and process.exit.time)
    return min(exit_times, default=evidence.taken_at)


def is_recent(job: Job, incident: Incident) -> bool:
    """Whether an incident came during the stall or shortly before it. Any counts where times are unknown."""
    return _came_within(job, incident, BEFORE_THE_STALL_S)


def came_since_progress(job: Job, incident: Incident) -> bool:
    """Whether no progress shows that the job has got over an incident.

    An error that was handled is over at the next step. After any other, the job may still use up what it had at hand.
    """
    error = incident.error
    was_handled = error is not None and error.fate == "caught" and not incident.has_ended_its_process
    if not was_handled and not incident.was_read:
        return is_recent(job, incident)
    if error and (error.step or 0) < (incident.process.step or 0):
        return False
    return _came_within(job, incident, _NOTICING_S)


def _came_within(job: Job, incident: Incident, margin_s: float) -> bool:
    stall_began = _stall_began(job)
    return stall_began is None or incident.time is None or incident.time >= stall_began - margin_s
