"""What a process's command says about its part in a job. Ray's are those of Ray 2.61.

Only the program counts: its arguments are the user's, and a forked worker inherits them.
"""

import re
from collections.abc import Sequence

from whyhang.model import Process

_PYTHON = re.compile(r"python[\d.]*t?")
_OPTIONS_WITH_A_VALUE = ("-W", "-X")
_HELPER = re.compile(
    r"from [\w.]+\.(?:resource|semaphore)_tracker import main\b.*|-m [\w.]+\.resource_tracker"
    r"|torch_shm_manager|wandb-core|wandb-service\b.*|-m wandb service",
    re.S,
)
"""Python's and joblib's trackers, torch's manager of shared memory, and wandb's service in its three forms."""
_RAY_DAEMON = re.compile(r"^ray::(?:DashboardAgent|RuntimeEnvAgent)|/ray/(?:core/src|dashboard|autoscaler|_private)/")


def program_of(command: tuple[str, ...]) -> tuple[str, ...]:
    """The executable, or for Python what it runs: a script, `-m` and a module, or `-c` and code. Then its arguments."""
    if not command or not _PYTHON.fullmatch(command[0].rpartition("/")[2]):
        return command
    words = command[1:]
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
        words = words[2:] if words[0] in _OPTIONS_WITH_A_VALUE else words[1:]
    return words


def is_a_helper(process: Process) -> bool:
    """A library has started it, and nothing of the job's waits for it."""
    words = program_of(process.command)
    if words[:1] == ("-c",):
        names = ["".join(words[1:2])]
    elif words[:1] == ("-m",):
        names = [" ".join(words[:2]), " ".join(words[:3])]
    else:
        names = [_path_of(process).rpartition("/")[2]]
    return any(map(_HELPER.fullmatch, names)) or is_a_ray_daemon(process)


def is_a_ray_daemon(process: Process) -> bool:
    return not is_a_ray_worker(process) and bool(_RAY_DAEMON.search(_path_of(process)))


def is_a_ray_worker(process: Process) -> bool:
    """It takes its title once it has started."""
    path = _path_of(process)
    return (path.startswith("ray::") and not _RAY_DAEMON.match(path)) or "/ray/_private/workers/" in path


def is_a_raylet(process: Process) -> bool:
    return _path_of(process).endswith("/raylet")


def _path_of(process: Process) -> str:
    return "".join(program_of(process.command)[:1])


def is_a_fork_server(process: Process) -> bool:
    """multiprocessing's, which starts every worker by default from Python 3.14. They inherit its command."""
    return not process.forked and any("from multiprocessing.forkserver import main" in word for word in process.command)


def starts_tasks_elsewhere(command: Sequence[str]) -> bool:
    """Whether a command is a scheduler's client, such as `srun`, whose tasks are not its children."""
    return bool(command) and command[0].rpartition("/")[2] == "srun"


def has_loaded_ray(process: Process) -> bool:
    """Whether the probe saw Ray among a process's modules."""
    return "ray" in process.versions


def uses_ray(process: Process) -> bool:
    """Whether a process has loaded Ray, by the probe's word or by its stacks."""
    if has_loaded_ray(process):
        return True
    return any("ray/_private/" in frame.file for thread in process.threads for frame in thread.stack)


def has_native_callbacks(process: Process) -> bool:
    """Whether a process has loaded a library whose native threads can call Python code at any time."""
    return not {"ray", "grpc"}.isdisjoint(process.versions)


def may_be_of_a_job(task_name: str) -> bool:
    """Whether the kernel's name for a process or thread is one that Python, torch or Ray gives."""
    return task_name.startswith(("python", "pt_", "ray::"))


def is_of_the_gpu_driver(task_name: str) -> bool:
    """Whether the kernel's name for a process or thread is that of one of NVIDIA's."""
    return task_name.startswith("nvidia")
