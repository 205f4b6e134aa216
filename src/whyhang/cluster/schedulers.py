"""Running one command on every node of a job, by the scheduler that the job has."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.cluster.launching import module_command
from whyhang.model import InputError
from whyhang.model.secrets import scrub
from whyhang.model.text import as_text

_QUERY_DEADLINE_S = 30.0
_SLURM_JOB = re.compile(r"\d{1,12}(_\d{1,9})?", re.ASCII)
_GPUS_BY_TASK = re.compile(
    r"\s*(?P<tasks>\d+)\s+(?P<on_each_node>\S+)\s+\S*?gres[:/]gpu(?::[^:=,\s]+)?[:=](?P<each>\d+)(?![^,\s])", re.ASCII
)
"""As in `gres:gpu:2` (Slurm 22.05) and `cpu=4,gres/gpu:a100=2` (later)."""
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


class Scheduler(NamedTuple):
    label: str
    target: str
    """What the command on each node is to look for."""
    prefix: list[str]
    environment: dict[str, str]
    nodes: int | None = None


class Output(NamedTuple):
    printed: bytes
    complaint: str


def slurm(job_id: str) -> Scheduler:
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
    answer = _run(["squeue", "--noheader", "--jobs", job_id, "--format", "%A %T %D"], environment, _QUERY_DEADLINE_S)
    rows = [row for line in as_text(answer.printed).splitlines() if len(row := line.split()) == 3]
    if not rows:
        why = f" ({answer.complaint})" if answer.complaint else ""
        raise InputError(f"Slurm lists no job {job_id}{why}. If it has ended, `whyhang explain` reads its log.")
    number, state, nodes = next((row for row in rows if row[0] == job_id), rows[0])
    if rows[1:]:
        raise InputError(f"Slurm job {job_id} has {len(rows)} parts; name one, as in {job_id}_0.")
    if state != "RUNNING" or not nodes.isdecimal():
        raise InputError(f"Slurm job {job_id} is {state.lower()}, and only a running job can be looked at.")
    prefix = ["srun", "--jobid", number, "--overlap", "--nodes", nodes, "--ntasks", nodes, "--ntasks-per-node", "1"]
    prefix += ["--job-name", "whyhang", "--mpi", "none", "--input", "none", "--kill-on-bad-exit=0", "--wait", "0"]
    prefix += _all_gpus(job_id, int(nodes), environment)
    return Scheduler(f"Slurm job {job_id}", number, prefix, environment, int(nodes))


def _all_gpus(job_id: str, nodes: int, environment: dict[str, str]) -> list[str]:
    """The options that show our tasks all the GPUs of a job that asked for them by task.

    A step that asks for none takes the job's request (`_copy_job_tres_to_step`, Slurm 22.05 to 26.05). Our one task on
    a node would then get one task's share. Slurm 22.05 does not give every node all of its own for `--gpus`, so that is
    only for a job whose nodes may differ.
    """
    query = ["squeue", "--noheader", "--jobs", job_id, "--Format", "NumTasks:20,NTPerNode:20,tres-per-task:300"]
    match = _GPUS_BY_TASK.match(as_text(_run(query, environment, _QUERY_DEADLINE_S).printed))
    if match is None:
        return []
    tasks, each = int(match["tasks"]), int(match["each"])
    if match["on_each_node"].isdecimal() and int(match["on_each_node"]) * nodes == tasks:
        return ["--gpus-per-node", str(tasks // nodes * each)]
    return ["--gpus", str(tasks * each)]


def ray() -> Scheduler:
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray: run `pip install 'whyhang[ray]'` in the cluster's environment.")
    return Scheduler("the Ray cluster", "ray", module_command("whyhang.cluster.ray_driver"), dict(os.environ))


def on_every_node(scheduler: Scheduler, command: Sequence[str], deadline_s: float) -> Output:
    return _run([*scheduler.prefix, *command], scheduler.environment, deadline_s)


def _run(command: list[str], environment: dict[str, str], deadline_s: float) -> Output:
    """What has been printed by the deadline is still of use."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        child: subprocess.Popen[bytes] = subprocess.Popen(command, env=environment, **pipes)  # type: ignore[call-overload]
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from None
    try:
        printed, said = child.communicate(timeout=deadline_s)
    except subprocess.TimeoutExpired as late:
        return Output(late.stdout or b"", f"no answer in {deadline_s:.0f} s")
    finally:
        child.terminate()  # srun then cancels its own step, and no other.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(5)
        child.kill()
    lines = [line.strip() for line in as_text(said).splitlines() if line.strip()]
    telling = [line for line in lines if not re.match(r"srun: error: \S+: tasks? |srun: launch/", line)] or lines
    return Output(printed, scrub(telling[-1])[:300] if telling else "")
