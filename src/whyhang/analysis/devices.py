"""What a process's GPUs are doing. NCCL waits by spinning, so utilisation is read with power and memory traffic."""

from collections.abc import Iterable
from typing import Literal

from whyhang.analysis.job import Job
from whyhang.model.evidence import Gpu, Machine
from whyhang.model.process import Process
from whyhang.model.ranks import brief_ranks

State = Literal["computing", "waiting", "idle", "unclear"]

_IDLE_PERCENT, _SPINNING_PERCENT, _TRAFFIC_PERCENT = 5, 90, 1
"""A kernel that only waits moves no memory at all."""
_WAITING_POWER, _COMPUTING_POWER = 0.45, 0.6
"""Shares of the power limit. Reports of hung jobs show about a quarter, and small cards idle nearer to half."""
_FULL_MEMORY = 0.95
_WORDS: dict[State, str] = {
    "computing": ": computing",
    "waiting": ": waiting, not computing",
    "idle": ": idle",
    "unclear": "",
}


def is_computing(job: Job, process: Process) -> bool | None:
    """Whether any GPU of the process computes. None where its GPUs are unknown, or the readings cannot tell."""
    gpus = _telling(job, process)
    states = list(map(_state, gpus))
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
    gpus = gpus_of(machine, process)
    return gpus if known_gpus(machine, process) or len(set(map(_state, gpus))) == 1 else []


def is_idle(job: Job, process: Process) -> bool:
    """Whether its GPUs are known to run nothing, so that its host cannot be waiting for one."""
    gpus = _telling(job, process)
    return bool(gpus) and all(_state(gpu) == "idle" for gpu in gpus)


def is_spinning(job: Job, process: Process) -> bool:
    """Whether a GPU of the process runs a kernel that only waits."""
    return any(_state(gpu) == "waiting" for gpu in _telling(job, process))


def describe_gpus(job: Job, processes: Iterable[Process]) -> tuple[str, ...]:
    """One sentence for each state that the processes' GPUs are in."""
    alike: dict[State, dict[tuple[str | None, int], tuple[Gpu, int | None]]] = {}
    for process in processes:
        machine = job.machine(process.host)
        visible = visible_gpus(machine, process)
        for gpu in gpus_of(machine, process):
            if gpu.utilisation_percent is not None:
                number = visible.index(gpu) if gpu in visible and _numbers_hold(machine, process) else None
                alike.setdefault(_state(gpu), {})[process.host, gpu.index] = gpu, number
    return tuple(
        f"{_name(found, len(job.evidence.machines) > 1)}: {_readings([gpu for gpu, _ in found.values()], state)}."
        for state in _WORDS
        if (found := alike.get(state))
    )


def _state(gpu: Gpu) -> State:
    if gpu.utilisation_percent is None:
        return "unclear"
    if gpu.utilisation_percent < _IDLE_PERCENT:
        return "idle"
    spins = gpu.utilisation_percent >= _SPINNING_PERCENT
    if gpu.memory_busy_percent is not None:  # Power misleads: a hung H100 draws 152 W, and may be capped at 250 W.
        return "computing" if gpu.memory_busy_percent >= _TRAFFIC_PERCENT else "waiting" if spins else "unclear"
    if gpu.power_w is None or not gpu.power_limit_w:
        return "unclear"
    power = gpu.power_w / gpu.power_limit_w
    return "computing" if power >= _COMPUTING_POWER else "waiting" if spins and power < _WAITING_POWER else "unclear"


def known_gpus(machine: Machine, process: Process) -> list[Gpu]:
    return [gpu for gpu in machine.gpus if gpu.index in process.devices or process.pid in gpu.pids]


def gpus_of(machine: Machine, process: Process) -> list[Gpu]:
    """Those that it is known to use, or else those that it may."""
    own = known_gpus(machine, process)
    if own or not process.uses_gpu:
        return own
    # In a container NVML may list the host's pids, so any visible GPU that is in use may be the process's.
    visible = visible_gpus(machine, process)
    return [gpu for gpu in visible if gpu.pids] or visible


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


def _numbers_hold(machine: Machine, process: Process) -> bool:
    """CUDA counts the fastest card first, and nvidia-smi by bus."""
    return (
        len({gpu.name for gpu in machine.gpus}) == 1
        or process.environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or process.environment.get("CUDA_VISIBLE_DEVICES", "").startswith("GPU-")
    )


def _name(found: dict[tuple[str | None, int], tuple[Gpu, int | None]], with_host: bool) -> str:
    hosts = {host for host, _ in found}
    if len(hosts) > 1:
        return f"{len(found):,} GPUs on {len(hosts):,} nodes"
    pairs = sorted((gpu.index, number) for gpu, number in found.values())
    name = f"GPU{'s' if len(pairs) > 1 else ''} {brief_ranks(index for index, _ in pairs)}"
    if all(number is not None for _, number in pairs) and any(index != number for index, number in pairs):
        name += f" (cuda:{','.join(dict.fromkeys(str(number) for _, number in pairs))})"
    host = hosts.pop()
    return f"{name} of {host}" if with_host and host else name


def _readings(gpus: list[Gpu], state: State) -> str:
    text = f"{_span(gpu.utilisation_percent for gpu in gpus)}%"
    if power := _span(gpu.power_w for gpu in gpus):
        limit = _span(gpu.power_limit_w for gpu in gpus)
        text += f" at {power} W" + (f" of {limit} W" if limit else "")
    sizes = [(gpu.memory_used_mb or 0, gpu.memory_total_mb) for gpu in gpus if gpu.memory_total_mb]
    used, total = max(sizes, key=lambda size: size[0] / size[1], default=(0, 1))
    full = f"; memory is nearly full ({used:,} of {total:,} MiB)" if used >= _FULL_MEMORY * total else ""
    return text + _WORDS[state] + full


def _span(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return "-".join(dict.fromkeys(f"{end(known):.0f}" for end in (min, max))) if known else ""
