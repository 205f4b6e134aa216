"""A launcher with no rank of its own at work, whose job is on nodes that we may not see."""

from whyhang.analysis.job import Job
from whyhang.analysis.stacks import waits_for_other_nodes
from whyhang.model.diagnosis import Finding
from whyhang.model.process import Process

_SRUN = Finding(
    "unknown",
    "possible",
    "Only srun's client is seen here: the tasks that it starts are not below it.",
    next_steps=(
        "Put whyhang inside: `srun whyhang run -- COMMAND`. For this job, run `whyhang attach --slurm JOBID`.",
    ),
)
_AGENT = Finding(
    "unknown",
    "possible",
    "The launcher is waiting for its other nodes, which are out of sight.",
    next_steps=("See that every node was started, with the same address and port, and under one shared `--dir`.",),
)


def waits_elsewhere(job: Job) -> Finding | None:
    """Its silence says nothing about the job, so it is never a hang."""
    living = [process for process in job.processes if process.state != "exited"]
    if any(process.step or (process.rendezvous and process.rendezvous.joined) for process in living):
        return None
    if any(process.command[:1] and process.command[0].rpartition("/")[2] == "srun" for process in living):
        return _SRUN
    if any(process.rank is not None for process in living) or 0 < job.world_size <= len(job.ranks):
        return None
    return _AGENT if any(map(_is_waiting_agent, living)) else None


def _is_waiting_agent(process: Process) -> bool:
    return process.main_thread is not None and waits_for_other_nodes(process.main_thread.stack)
