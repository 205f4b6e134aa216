"""The program that `attach --slurm` and `attach --ray` start on each node. It prints its captures as summary lines."""

import functools
import os
import socket
import sys

from msgspec.structs import replace

from whyhang.cluster.summary import summary_line
from whyhang.collect import procfs
from whyhang.collect.deadline import Task
from whyhang.collect.discovery import RunningJob, training_jobs
from whyhang.collect.live_environment import environment, is_ray_worker
from whyhang.model import Evidence, Machine
from whyhang.supervise.attach_recorders import RecorderWatch
from whyhang.supervise.attaching import AttachSettings, follow

_MAX_LINE_BYTES = 500_000
"""The longest summary line that an agent prints. It is about as much as the format's 999 words hold."""
_MARGIN_S = 70.0
"""How much longer than its watch a job may take. It is less than `attach_cluster` allows the whole agent."""


def main() -> None:
    target = sys.argv[1]
    watch_s = float(sys.argv[2])
    patience_s = float(sys.argv[3])
    jobs = _ray_jobs() if target == "ray" else _slurm_jobs(target)
    host = socket.gethostname()

    tasks = [Task(functools.partial(_last_captures, job, watch_s, patience_s)) for job in jobs]
    captures = []
    for job, task in zip(jobs, tasks, strict=True):
        for evidence in task.result(watch_s + _MARGIN_S):
            captures.append(replace(evidence, node=f"{host}-{job.pid}"))
    if not captures:  # A node with no job still says that it was reached.
        captures.append(Evidence("attach", machines=(Machine(host),), node=f"{host}-{os.getpid()}"))
    for evidence in captures:
        print(summary_line(evidence, _MAX_LINE_BYTES, whole=True), flush=True)


def _last_captures(job: RunningJob, watch_s: float, patience_s: float) -> list[Evidence]:
    """Watch a job and return its last two captures, or none if it ends. A proof counts only if both show it."""
    captures: list[Evidence] = []
    recorders = RecorderWatch(job, remote_exec=False)
    for evidence, diagnosis, is_settled in follow(job, AttachSettings(patience_s)):
        captures = [*captures[-1:], evidence]
        recorders.note(evidence)
        is_healthy = is_settled and diagnosis.verdict == "healthy"
        is_time_up = evidence.stall is not None and evidence.stall.watched_for_s >= watch_s
        if is_healthy or is_time_up:
            if watch_s >= patience_s:  # A short watch is followed by a longer one, which a dump would disturb.
                captures[-1], _ = recorders.add_histories(evidence, diagnosis)
            return captures
    return []


def _slurm_jobs(job_id: str) -> list[RunningJob]:
    def is_of_the_job(pid: int) -> bool:
        variables = procfs.environment(pid)
        is_of_this_node = variables.get("SLURMD_NODENAME") == os.getenv("SLURMD_NODENAME")
        return variables.get("SLURM_JOB_ID") == job_id and is_of_this_node

    return [job for job in training_jobs() if any(is_of_the_job(entry.pid) for entry in job.processes())]


def _ray_jobs() -> list[RunningJob]:
    """Return Ray Train's workers, if there are any: its driver and its controller only wait for them."""
    network = procfs.link("/proc/self/ns/net")
    workers = [job for job in training_jobs() if is_ray_worker(job.pid)]
    workers = [job for job in workers if procfs.link(f"/proc/{job.pid}/ns/net") in (network, "")]
    ranked = [job for job in workers if "RANK" in environment(job.pid)]
    return ranked or [job for job in workers if "TrainWorker" in " ".join(job.command)]
