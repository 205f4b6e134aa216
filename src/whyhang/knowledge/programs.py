"""What a process's command, name and modules say about its part in a job. Ray's are those of Ray 2.61.

Of a command only the program counts: its arguments are the user's, and a forked worker inherits them.
"""

import os
import re
from collections.abc import Sequence

from whyhang.knowledge.libraries import HELPER_PROGRAMS, LAUNCHERS, NATIVE_CALLBACK_PACKAGES, TASK_NAMES
from whyhang.model import Process

_PYTHON = re.compile(r"python[\d.]*[dmt]*")
"""The interpreter's name, with the flags of its ABI: python, python3.6m, python3.13t."""
_OPTIONS_WITH_A_VALUE = ("-W", "-X")
_OPTIONS_THAT_NAME_THE_PROGRAM = ("-m", "-c")
_HELPER = re.compile("|".join(HELPER_PROGRAMS), re.S)
_RAY_DAEMON = re.compile(r"^ray::(?:DashboardAgent|RuntimeEnvAgent)|/ray/(?:core/src|dashboard|autoscaler|_private)/")


def program_of(command: tuple[str, ...]) -> tuple[str, ...]:
    """Return a command from its program on: the executable, or for Python a script, `-m` and a module, or `-c`."""
    if command and _PYTHON.fullmatch(os.path.basename(command[0])):
        return without_python_options(command[1:])
    return command


def without_python_options(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the interpreter's arguments from the program on."""
    words = tuple(arguments)
    while words and words[0].startswith("-") and words[0] not in _OPTIONS_THAT_NAME_THE_PROGRAM:
        option_length = 2 if words[0] in _OPTIONS_WITH_A_VALUE else 1
        words = words[option_length:]
    return words


def _program_path(process: Process) -> str:
    words = program_of(process.command)
    return words[0] if words else ""


def _inline_code(process: Process) -> str:
    """Return the code that Python was given with `-c`, or an empty string."""
    words = program_of(process.command)
    return words[1] if len(words) > 1 and words[0] == "-c" else ""


def is_a_helper(process: Process) -> bool:
    """Whether a library has started a process for its own use, so that nothing of the job's waits for it."""
    words = program_of(process.command)
    if words[:1] == ("-c",):
        names = [_inline_code(process)]
    elif words[:1] == ("-m",):
        names = [" ".join(words[:2]), " ".join(words[:3])]
    else:
        names = [os.path.basename(_program_path(process))]
    return any(_HELPER.fullmatch(name) for name in names) or is_a_ray_daemon(process)


def is_a_fork_server(process: Process) -> bool:
    """Whether a process is multiprocessing's fork server, which starts every worker by default from Python 3.14.

    The workers inherit its command.
    """
    return not process.forked and "from multiprocessing.forkserver import main" in _inline_code(process)


def starts_tasks_elsewhere(command: Sequence[str]) -> bool:
    """Whether a command is a scheduler's client, such as `srun`, whose tasks are not its children."""
    if not command:
        return False
    program = os.path.basename(command[0])
    return any(program in launcher.remote_clients for launcher in LAUNCHERS)


def is_a_ray_daemon(process: Process) -> bool:
    """Whether a process is one of Ray's own, which runs none of the user's code."""
    return not is_a_ray_worker(process) and bool(_RAY_DAEMON.search(_program_path(process)))


def is_a_ray_worker(process: Process) -> bool:
    """Whether a process runs Ray's tasks or actors. A worker takes the title `ray::...` only once it has started."""
    path = _program_path(process)
    if "/ray/_private/workers/" in path:
        return True
    return path.startswith("ray::") and not _RAY_DAEMON.match(path)


def is_a_raylet(process: Process) -> bool:
    """Whether a process is the daemon that starts Ray's workers on its node."""
    return _program_path(process).endswith("/raylet")


def has_loaded_ray(process: Process) -> bool:
    """Whether Ray is among the libraries whose versions were seen in a process."""
    return "ray" in process.versions


def uses_ray(process: Process) -> bool:
    """Whether a process has loaded Ray, by its versions or by its stacks."""
    if has_loaded_ray(process):
        return True
    return any("ray/_private/" in frame.file for thread in process.threads for frame in thread.stack)


def has_native_callbacks(process: Process) -> bool:
    """Whether a process has loaded a library whose native threads can call Python code at any time."""
    return not NATIVE_CALLBACK_PACKAGES.isdisjoint(process.versions)


def may_be_of_a_job(task_name: str) -> bool:
    """Whether the kernel's name for a process or thread is one that Python, torch or Ray gives."""
    return task_name.startswith(TASK_NAMES)


def is_of_the_gpu_driver(task_name: str) -> bool:
    """Whether the kernel's name for a process or thread is that of one of NVIDIA's."""
    return task_name.startswith("nvidia")
