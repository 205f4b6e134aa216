"""What a process's command says about its part in a job. Ray's are those of Ray 2.61."""

import re

from whyhang.model import Process

_HELPER = re.compile(r"resource_tracker|semaphore_tracker|torch_shm_manager|wandb")
_RAY_DAEMON = re.compile(r"^ray::(?:DashboardAgent|RuntimeEnvAgent)|/ray/(?:core/src|dashboard|autoscaler|_private)/")


def is_a_helper(process: Process) -> bool:
    """A library has started it, and nothing of the job's waits for it."""
    return bool(_HELPER.search(" ".join(process.command))) or is_a_ray_daemon(process)


def is_a_ray_daemon(process: Process) -> bool:
    return not is_a_ray_worker(process) and bool(_RAY_DAEMON.search(" ".join(process.command[:3])))


def is_a_ray_worker(process: Process) -> bool:
    """It takes its title once it has started."""
    words = " ".join(process.command[:3])
    return (words.startswith("ray::") and not _RAY_DAEMON.match(words)) or "/ray/_private/workers/" in words


def is_a_raylet(process: Process) -> bool:
    return "".join(process.command[:1]).endswith("/raylet")
