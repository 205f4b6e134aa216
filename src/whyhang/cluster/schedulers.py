"""Running one command on every node of a job, by the scheduler that the job has."""

import importlib.util
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.cluster.launching import module_command
from whyhang.model import InputError
from whyhang.model.debugging import suppressed
from whyhang.model.secrets import scrub
from whyhang.model.text import as_text

logger = logging.getLogger(__name__)

_QUERY_DEADLINE_S = 30.0
"""How long squeue has to answer."""
_TERM_DEADLINE_S = 5.0
"""How long srun has to cancel its step."""
_MAX_COMPLAINT_CHARS = 300
_SLURM_JOB = re.compile(r"\d{1,12}(_\d{1,9})?", re.ASCII)
_GPUS_BY_TASK = re.compile(
    r"\s*(?P<tasks>\d+)\s+(?P<on_each_node>\S+)\s+\S*?gres[:/]gpu(?::[^:=,\s]+)?[:=](?P<each>\d+)(?![^,\s])", re.ASCII
)
"""A job's tasks and their GPUs, as in `gres:gpu:2` (Slurm 22.05) and `cpu=4,gres/gpu:a100=2` (later)."""
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
"""The variables that say how to reach the cluster, and not what a job is like."""
_ROUTINE_SRUN_LINE = re.compile(r"srun: error: \S+: tasks? |srun: launch/")
"""A line by which srun says that a task failed, and not why."""


class Scheduler(NamedTuple):
    label: str
    target: str
    """What the command on each node is to look for."""
    prefix: list[str]
    """The words before a command that run it on every node."""
    environment: dict[str, str]
    nodes: int | None = None


class Output(NamedTuple):
    printed: bytes
    complaint: str
    """The line of stderr that says most, or why there was no answer."""


class _SlurmJob(NamedTuple):
    number: str
    """The job's own id, also for a part of an array."""
    nodes: int


def slurm(job_id: str) -> Scheduler:
    """Return the scheduler that adds a step, of one task on each node, to a running Slurm job."""
    if not _SLURM_JOB.fullmatch(job_id):
        raise InputError(f"{job_id!r} is not a Slurm job id: give a number from `squeue --me`, such as 1234 or 1234_7.")
    if not (shutil.which("squeue") and shutil.which("srun")):
        raise InputError("--slurm needs squeue and srun, which are not on PATH here. Run it on a login node.")
    # Inside an allocation, these would shape our step like that job's.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM_", "SRUN_", "SQUEUE_")) or name.startswith(_OF_THE_SITE)
    }
    job = _running_job(job_id, environment)
    nodes = str(job.nodes)
    prefix = ["srun", "--jobid", job.number, "--overlap", "--nodes", nodes, "--ntasks", nodes, "--ntasks-per-node", "1"]
    prefix += ["--job-name", "whyhang", "--mpi", "none", "--input", "none", "--kill-on-bad-exit=0", "--wait", "0"]
    prefix += _options_for_all_gpus(job_id, job.nodes, environment)
    return Scheduler(f"Slurm job {job_id}", job.number, prefix=prefix, environment=environment, nodes=job.nodes)


def _running_job(job_id: str, environment: dict[str, str]) -> _SlurmJob:
    """Ask squeue for a job. Raise InputError unless it is one job, and runs."""
    answer = _run(["squeue", "--noheader", "--jobs", job_id, "--format", "%A %T %D"], environment, _QUERY_DEADLINE_S)
    lines = [line.split() for line in as_text(answer.printed).splitlines()]
    rows = [columns for columns in lines if len(columns) == 3]
    if not rows:
        why = f" ({answer.complaint})" if answer.complaint else ""
        raise InputError(f"Slurm lists no job {job_id}{why}. If it has ended, `whyhang explain` reads its log.")
    if len(rows) > 1:
        raise InputError(f"Slurm job {job_id} has {len(rows)} parts; name one, as in {job_id}_0.")
    number, state, nodes = rows[0]
    if state != "RUNNING" or not nodes.isdecimal():
        raise InputError(f"Slurm job {job_id} is {state.lower()}, and only a running job can be looked at.")
    return _SlurmJob(number, int(nodes))


def _options_for_all_gpus(job_id: str, nodes: int, environment: dict[str, str]) -> list[str]:
    """Return the options that show our tasks all the GPUs of a job that asked for them by task.

    A step that asks for none takes the job's request (`_copy_job_tres_to_step`, Slurm 22.05 to 26.05). Our one task on
    a node would then get one task's share. Slurm 22.05 does not give every node all of its own for `--gpus`, so that is
    only for a job whose nodes may differ.
    """
    query = ["squeue", "--noheader", "--jobs", job_id, "--Format", "NumTasks:20,NTPerNode:20,tres-per-task:300"]
    answer = _run(query, environment, _QUERY_DEADLINE_S)
    match = _GPUS_BY_TASK.match(as_text(answer.printed))
    if match is None:
        return []
    tasks = int(match["tasks"])
    gpus_per_task = int(match["each"])
    if match["on_each_node"].isdecimal() and int(match["on_each_node"]) * nodes == tasks:
        return ["--gpus-per-node", str(tasks // nodes * gpus_per_task)]
    return ["--gpus", str(tasks * gpus_per_task)]


def ray() -> Scheduler:
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray: run `pip install 'whyhang[ray]'` in the cluster's environment.")
    driver = module_command("whyhang.cluster.ray_driver")
    return Scheduler("the Ray cluster", "ray", prefix=driver, environment=dict(os.environ))


def on_every_node(scheduler: Scheduler, command: Sequence[str], deadline_s: float) -> Output:
    return _run([*scheduler.prefix, *command], scheduler.environment, deadline_s)


def _run(command: list[str], environment: dict[str, str], deadline_s: float) -> Output:
    """Run a command. If it is late, end it, and return what it has printed: that is still of use."""
    logger.debug("Running %s", command)
    try:
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from None
    try:
        stdout, stderr = child.communicate(timeout=deadline_s)
    except subprocess.TimeoutExpired as late:
        return Output(late.stdout or b"", f"no answer in {deadline_s:.0f} s")
    finally:
        child.terminate()  # srun then cancels its own step, and no other.
        with suppressed(subprocess.TimeoutExpired):
            child.wait(_TERM_DEADLINE_S)
        child.kill()
    if stderr:
        logger.debug("The stderr of %s:\n%s", command[0], as_text(stderr))
    return Output(stdout, _complaint_in(as_text(stderr)))


def _complaint_in(stderr: str) -> str:
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    if not lines:
        return ""
    telling = [line for line in lines if not _ROUTINE_SRUN_LINE.match(line)]
    last = (telling or lines)[-1]
    return scrub(last)[:_MAX_COMPLAINT_CHARS]
