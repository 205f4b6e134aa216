"""`attach --slurm` and `attach --ray` start this on each node. It prints what it saw, as summary lines."""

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
_MARGIN_S = 70.0


def main() -> None:
    target, watch_s, patience_s = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
    jobs, host = _ray_jobs() if target == "ray" else _slurm_jobs(target), socket.gethostname()
    tasks = [Task(functools.partial(_last_captures, job, watch_s, patience_s)) for job in jobs]
    seen = [
        replace(evidence, node=f"{host}-{job.pid}")
        for job, task in zip(jobs, tasks, strict=True)
        for evidence in task.result(watch_s + _MARGIN_S)
    ]
    for evidence in seen or [Evidence("attach", machines=(Machine(host),), node=f"{host}-{os.getpid()}")]:
        print(summary_line(evidence, _MAX_LINE_BYTES, whole=True), flush=True)


def _last_captures(job: RunningJob, watch_s: float, patience_s: float) -> list[Evidence]:
    """Two, because a proof counts only if both show it."""
    captures: list[Evidence] = []
    recorders = RecorderWatch(job, remote_exec=False)
    for evidence, diagnosis, settled in follow(job, AttachSettings(patience_s)):
        captures = [*captures[-1:], evidence]
        recorders.note(evidence)
        if (settled and diagnosis.verdict == "healthy") or (evidence.stall and evidence.stall.watched_for_s >= watch_s):
            if watch_s >= patience_s:  # A glance is followed by a longer look, which a dump would disturb.
                captures[-1] = recorders.add_histories(evidence, diagnosis)[0]
            return captures
    return []


def _slurm_jobs(job_id: str) -> list[RunningJob]:
    def is_of_the_job(pid: int) -> bool:
        theirs = procfs.environment(pid)
        return theirs.get("SLURM_JOB_ID") == job_id and theirs.get("SLURMD_NODENAME") == os.getenv("SLURMD_NODENAME")

    return [job for job in training_jobs() if any(is_of_the_job(entry.pid) for entry in job.processes())]


def _ray_jobs() -> list[RunningJob]:
    """Ray Train's workers, if there are any: its driver and its controller only wait for them."""
    network = procfs.link("/proc/self/ns/net")
    workers = [job for job in training_jobs() if is_ray_worker(job.pid)]
    workers = [job for job in workers if procfs.link(f"/proc/{job.pid}/ns/net") in (network, "")]
    ranked = [job for job in workers if "RANK" in environment(job.pid)]
    return ranked or [job for job in workers if "TrainWorker" in " ".join(job.command)]
