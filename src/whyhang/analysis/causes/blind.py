"""A job whose stacks may not be read: what procfs alone says, which is too little to call it hung."""

from whyhang.analysis.causes import words
from whyhang.analysis.job import Job
from whyhang.analysis.waits import computes
from whyhang.model.diagnosis import Cause, Finding
from whyhang.model.process import Process
from whyhang.model.ranks import name_ranks

_WAITS = {
    "futex": "asleep on a lock or a collective",
    "child": "asleep until a child ends",
    "read": "asleep in a read",
    "write": "asleep in a write",
    "file_lock": "asleep on a file lock",
    "disk": "waiting for a disk or a driver",
}
_ABSENCES: dict[str, Cause] = {"exited": "rank_died", "stopped": "rank_stopped"}


def is_blind(job: Job) -> bool:
    """Some process runs Python, and none shows a stack or a history."""
    living = [process for process in job.processes if process.python and process.state == "alive"]
    seen = any(process.history or any(thread.stack for thread in process.threads) for process in living)
    return job.evidence.source == "attach" and bool(living) and not seen


def explain_blindly(job: Job) -> Finding:
    alike: dict[str, list[Process]] = {}
    for process in job.ranks.values() or job.processes:
        alike.setdefault(_state(process), []).append(process)
    evidence = tuple(f"{_name(processes)}: {state}." for state, processes in alike.items())
    steps = tuple(gap.remedy for gap in job.evidence.gaps if "stacks" in gap.what and gap.remedy)[:1]
    steps = steps or ("Start the job under `whyhang run`.",)
    for state, cause in _ABSENCES.items():
        if ranks := tuple(rank for rank, process in sorted(job.ranks.items()) if process.state == state):
            summary = f"{words.sentence(words.verb(ranks, 'has', 'have'))} {state}. The others' stacks cannot be read."
            return Finding(cause, "possible", summary, ranks, evidence=evidence, next_steps=steps)
    summary = "The job's stacks cannot be read, so there is no telling what it does or waits for."
    return Finding("unknown", "possible", summary, evidence=evidence, next_steps=steps)


def _state(process: Process) -> str:
    if process.state != "alive":
        return process.state
    if any(map(computes, process.threads)):
        return "running, which may be work or a spinning wait"
    call = process.main_thread.syscall if process.main_thread else None
    return _WAITS.get(call.kind, "asleep") if call else "asleep"


def _name(processes: list[Process]) -> str:
    if ranks := [process.rank for process in processes if process.rank is not None]:
        return words.sentence(name_ranks(ranks))
    return "Process " + words.clip(", ".join(str(process.pid) for process in processes), 60)
