"""A job of which only procfs can be read: no stack, and no history of collectives."""

from whyhang.analysis.event_log import ranks_of
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.states import JobView
from whyhang.model import Cause, Fact, Kind, Process, State

_CAUSE_OF_STATE: dict[str, Cause] = {"exited": "rank_died", "stopped": "rank_stopped"}
"""The states of a process that accuse it. A death comes first, because a stopped rank may yet be continued."""


def explain_blindly(job: JobView) -> Candidate:
    """Say what each process sleeps in, and suspect those that are not running at all."""
    by_activity: dict[str, list[State]] = {}
    for process in job.ranks.values() or job.processes:
        state = State(Kind.PROCESS, process, rank=process.rank)
        by_activity.setdefault(_activity_of(process), []).append(state)
    facts = [Fact("sleeping", states=states, names=[activity]) for activity, states in by_activity.items()]

    for process_state, cause in _CAUSE_OF_STATE.items():
        ranks = ranks_of(by_activity.get(process_state, ()))
        if ranks:
            summary = Fact("blind", ranks, names=[process_state])
            return Candidate(cause, [summary, *facts], ranks, basis="inferred", rule="not_running_by_procfs")
    return Candidate("unknown", [Fact("blind"), *facts], basis="inferred", rule="blind")


def _activity_of(process: Process) -> str:
    """Return the process's state, or else the kind of system call that its main thread is in."""
    if process.state != "alive":
        return process.state
    if any(thread.computes for thread in process.threads):
        return "running"
    if process.main_thread and process.main_thread.syscall:
        return process.main_thread.syscall.kind
    return "other"
