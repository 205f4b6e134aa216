"""What a process's GPUs are doing. NCCL waits by spinning, so utilisation is read with power and memory traffic."""

from collections.abc import Mapping, Sequence
from typing import Literal

from whyhang.model import Gap, Gpu, Job, Machine, Process
from whyhang.model.history import SYNCHRONOUS_BACKENDS

GpuState = Literal["computing", "waiting", "idle", "unclear"]

NO_DRIVER = Gap("GPU state", "no NVIDIA driver")

_IDLE_PERCENT = 5
"""The utilisation below which a GPU counts as running nothing."""
_SPINNING_PERCENT = 90
"""The least utilisation of a GPU that waits. A kernel that spins runs all the time."""
_TRAFFIC_PERCENT = 1
"""The least memory traffic of a GPU that computes. A kernel that only waits moves no memory at all."""
_WAITING_POWER_SHARE = 0.45
"""The share of its power limit below which a busy GPU waits. Reports of hung jobs show about a quarter."""
_COMPUTING_POWER_SHARE = 0.6
"""The share of its power limit from which a GPU computes. Small cards idle nearer to half."""


def state_of(gpu: Gpu) -> GpuState:
    """Return what one reading of a GPU says that it is doing."""
    if gpu.utilisation_percent is None:
        return "unclear"
    if gpu.utilisation_percent < _IDLE_PERCENT:
        return "idle"
    may_spin = gpu.utilisation_percent >= _SPINNING_PERCENT
    traffic_percent = memory_traffic(gpu)
    if traffic_percent is not None:  # Power misleads: a hung H100 draws 152 W, and may be capped at 250 W.
        if traffic_percent >= _TRAFFIC_PERCENT:
            return "computing"
        return "waiting" if may_spin else "unclear"
    if gpu.power_w is None or not gpu.power_limit_w:
        return "unclear"
    power_share = gpu.power_w / gpu.power_limit_w
    if power_share >= _COMPUTING_POWER_SHARE:
        return "computing"
    if may_spin and power_share < _WAITING_POWER_SHARE:
        return "waiting"
    return "unclear"


def memory_traffic(gpu: Gpu) -> int | None:
    """Return how busy a GPU's memory is, in percent, or None if NVML cannot tell.

    A GB10 (DGX Spark) shares the host's memory: NVML gives no total for it, and always 0 traffic.
    """
    if gpu.memory_total_mb is None and gpu.memory_busy_percent == 0:
        return None
    return gpu.memory_busy_percent


def is_computing(job: Job, process: Process) -> bool | None:
    """Whether any GPU of the process computes. None where its GPUs are unknown, or the readings cannot tell."""
    gpus = _informative_gpus(job, process)
    computing = [gpu for gpu in gpus if state_of(gpu) == "computing"]
    if computing:
        # Another job's load says nothing of ours.
        may_be_anothers_load = all(_is_shared(job, process.host, gpu) for gpu in computing)
        return None if may_be_anothers_load else True
    if not gpus or any(state_of(gpu) == "unclear" for gpu in gpus):
        return None
    return False


def is_idle(job: Job, process: Process) -> bool:
    """Whether the GPUs of a process are known to run nothing, so that its host cannot be waiting for one."""
    gpus = _informative_gpus(job, process)
    return bool(gpus) and all(state_of(gpu) == "idle" for gpu in gpus)


def is_spinning(job: Job, process: Process) -> bool:
    """Whether a GPU of the process runs a kernel that only waits."""
    return any(state_of(gpu) == "waiting" for gpu in _informative_gpus(job, process))


def may_use_gpu(job: Job, process: Process) -> bool:
    """Whether a process may use a GPU. If the evidence does not say, only its backends or its machine rule it out."""
    if process.uses_gpu is not None:
        return process.uses_gpu
    groups = process.history.groups if process.history else ()
    if groups:
        return any(group.backend not in SYNCHRONOUS_BACKENDS for group in groups)
    machine = job.machine(process.host)
    is_known_to_have_none = bool(machine.host) and not machine.gpus
    return not is_known_to_have_none


def _is_shared(job: Job, host: str | None, gpu: Gpu) -> bool:
    """Whether another job uses a GPU too."""
    own_pids = [pid for pid in gpu.pids if job.find(host, pid) is not None]
    if own_pids:
        return len(own_pids) < len(gpu.pids)
    # In a container NVML's pids may be the host's, but their number still counts.
    own_users = [process for process in job.processes if process.host == host and gpu.index in process.devices]
    return 0 < len(own_users) < len(gpu.pids)


def _informative_gpus(job: Job, process: Process) -> list[Gpu]:
    """Return the GPUs whose readings tell of a process. Those that only may be its own do so if they all agree."""
    gpus = gpus_of(job, process)
    if known_gpus(job.machine(process.host), process):
        return gpus
    states = {state_of(gpu) for gpu in gpus}
    return gpus if len(states) == 1 else []


def known_gpus(machine: Machine, process: Process) -> list[Gpu]:
    """Return the GPUs that a process is known to use."""
    return [gpu for gpu in machine.gpus if gpu.index in process.devices or process.pid in gpu.pids]


def gpus_of(job: Job, process: Process) -> list[Gpu]:
    """Return the GPUs that a process is known to use, or else those that it may."""
    machine = job.machine(process.host)
    known = known_gpus(machine, process)
    if known or not process.uses_gpu:
        return known
    # In a container NVML may list the host's pids, so any visible GPU that is in use may be the process's.
    visible = [gpu for gpu in visible_gpus(machine, process) if not _is_another_ranks(job, process, gpu)]
    in_use = [gpu for gpu in visible if gpu.pids]
    return in_use or visible


def _is_another_ranks(job: Job, process: Process, gpu: Gpu) -> bool:
    """Whether another rank uses a GPU. Under Slurm each may call its own number 0, while we see only the first's."""
    users = (job.find(process.host, pid) for pid in gpu.pids)
    return any(user is not None and user.rank not in (None, process.rank) for user in users)


def visible_gpus(machine: Machine, process: Process) -> list[Gpu]:
    """Return the GPUs that a process can see, in CUDA's order."""
    return select_gpus(machine.gpus, process.environment)


def visible_device_names(environment: Mapping[str, str]) -> list[str] | None:
    """Return the entries of `CUDA_VISIBLE_DEVICES`, or None if it is not set."""
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return None
    return [name.strip() for name in environment["CUDA_VISIBLE_DEVICES"].split(",")]


def names_mig_instances(environment: Mapping[str, str]) -> bool:
    """Whether `CUDA_VISIBLE_DEVICES` names a part of a GPU. Such a name does not say of which."""
    return any(name.startswith("MIG-") for name in visible_device_names(environment) or ())


def select_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that an environment makes visible, in CUDA's order, and each once.

    As in CUDA, the list ends at the first name that is no device.
    """
    names = visible_device_names(environment)
    if names is None:
        return list(gpus)
    visible = []
    for name in names:
        named = [gpu for gpu in gpus if _is_named(gpu, name)]
        if len(named) != 1:
            break
        if named[0] not in visible:
            visible.append(named[0])
    return visible


def _is_named(gpu: Gpu, name: str) -> bool:
    """Whether a name is a GPU's index, or the beginning of its UUID."""
    if name.startswith("GPU-"):
        return (gpu.uuid or "").startswith(name)
    return name == str(gpu.index)
