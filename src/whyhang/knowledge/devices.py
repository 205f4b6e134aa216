"""What a process's GPUs are doing. NCCL waits by spinning, so utilisation is read with power and memory traffic."""

from typing import Literal

from whyhang.model import Gpu, Job, Machine, Process
from whyhang.model.history import SYNCHRONOUS_BACKENDS

GpuState = Literal["computing", "waiting", "idle", "unclear"]

_IDLE_PERCENT, _SPINNING_PERCENT, _TRAFFIC_PERCENT = 5, 90, 1
"""A kernel that only waits moves no memory at all."""
_WAITING_POWER, _COMPUTING_POWER = 0.45, 0.6
"""Shares of the power limit. Reports of hung jobs show about a quarter, and small cards idle nearer to half."""


def is_computing(job: Job, process: Process) -> bool | None:
    """Whether any GPU of the process computes. None where its GPUs are unknown, or the readings cannot tell."""
    gpus = _telling(job, process)
    states = list(map(state_of, gpus))
    if busy := [gpu for gpu, state in zip(gpus, states, strict=True) if state == "computing"]:
        return True if not all(_is_shared(job, process.host, gpu) for gpu in busy) else None
    return None if not gpus or "unclear" in states else False


def _is_shared(job: Job, host: str | None, gpu: Gpu) -> bool:
    """Another job's load says nothing of ours. In a container, NVML's pids may be the host's, but they do count."""
    ours = {job.find(host, pid) is not None for pid in gpu.pids}
    if ours != {False}:
        return len(ours) > 1
    users = sum(process.host == host and gpu.index in process.devices for process in job.processes)
    return 0 < users < len(gpu.pids)


def _telling(job: Job, process: Process) -> list[Gpu]:
    """Where it is not known which GPU is the process's, those that may be tell something only if they agree."""
    machine = job.machine(process.host)
    gpus = gpus_of(job, process)
    return gpus if known_gpus(machine, process) or len(set(map(state_of, gpus))) == 1 else []


def is_idle(job: Job, process: Process) -> bool:
    """Whether its GPUs are known to run nothing, so that its host cannot be waiting for one."""
    gpus = _telling(job, process)
    return bool(gpus) and all(state_of(gpu) == "idle" for gpu in gpus)


def may_use_gpu(job: Job, process: Process) -> bool:
    """Where the evidence does not say, it may unless its backends or its machine rule that out."""
    if process.uses_gpu is not None:
        return process.uses_gpu
    backends = {log.backend for log in process.history.groups} if process.history else set()
    machine = job.machine(process.host)
    return not (backends <= SYNCHRONOUS_BACKENDS if backends else machine.host and not machine.gpus)


def is_spinning(job: Job, process: Process) -> bool:
    """Whether a GPU of the process runs a kernel that only waits."""
    return any(state_of(gpu) == "waiting" for gpu in _telling(job, process))


def state_of(gpu: Gpu) -> GpuState:
    if gpu.utilisation_percent is None:
        return "unclear"
    if gpu.utilisation_percent < _IDLE_PERCENT:
        return "idle"
    spins = gpu.utilisation_percent >= _SPINNING_PERCENT
    traffic = memory_traffic(gpu)
    if traffic is not None:  # Power misleads: a hung H100 draws 152 W, and may be capped at 250 W.
        return "computing" if traffic >= _TRAFFIC_PERCENT else "waiting" if spins else "unclear"
    if gpu.power_w is None or not gpu.power_limit_w:
        return "unclear"
    power = gpu.power_w / gpu.power_limit_w
    return "computing" if power >= _COMPUTING_POWER else "waiting" if spins and power < _WAITING_POWER else "unclear"


def memory_traffic(gpu: Gpu) -> int | None:
    """In percent. A GB10 (DGX Spark) shares the host's memory: NVML gives no total for it, and always 0 traffic."""
    if gpu.memory_total_mb is None and gpu.memory_busy_percent == 0:
        return None
    return gpu.memory_busy_percent


def known_gpus(machine: Machine, process: Process) -> list[Gpu]:
    return [gpu for gpu in machine.gpus if gpu.index in process.devices or process.pid in gpu.pids]


def gpus_of(job: Job, process: Process) -> list[Gpu]:
    """Those that it is known to use, or else those that it may."""
    machine = job.machine(process.host)
    own = known_gpus(machine, process)
    if own or not process.uses_gpu:
        return own
    # In a container NVML may list the host's pids, so any visible GPU that is in use may be the process's.
    visible = [gpu for gpu in visible_gpus(machine, process) if not _is_anothers(job, process, gpu)]
    return [gpu for gpu in visible if gpu.pids] or visible


def _is_anothers(job: Job, process: Process, gpu: Gpu) -> bool:
    """Under Slurm every rank may call its own GPU number 0, while we see only the first rank's."""
    users = (job.find(process.host, pid) for pid in gpu.pids)
    return any(user is not None and user.rank not in (None, process.rank) for user in users)


def visible_gpus(machine: Machine, process: Process) -> list[Gpu]:
    """In CUDA's order. As in CUDA, the list ends at the first name that is no device."""
    names = process.environment.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        return list(machine.gpus)
    visible = []
    for name in map(str.strip, names.split(",")):
        by_uuid = name.startswith("GPU-")
        named = [g for g in machine.gpus if ((g.uuid or "").startswith(name) if by_uuid else str(g.index) == name)]
        if len(named) != 1:
            break
        visible += named
    return visible
