"""The readings of GPUs, in words."""

from collections.abc import Iterable

from whyhang.knowledge.devices import GpuState, gpus_of, state_of, visible_gpus
from whyhang.model import Gpu, Job, Machine, Process
from whyhang.model.quantities import span
from whyhang.model.ranks import brief_ranks

_FULL_MEMORY = 0.95
_WORDS: dict[GpuState, str] = {
    "computing": ": computing",
    "waiting": ": waiting, not computing",
    "idle": ": idle",
    "unclear": "",
}


def describe_gpus(job: Job, processes: Iterable[Process]) -> tuple[str, ...]:
    """One sentence for each state that the processes' GPUs are in."""
    alike: dict[GpuState, dict[tuple[str | None, int], tuple[Gpu, int | None]]] = {}
    for process in processes:
        machine = job.machine(process.host)
        visible = visible_gpus(machine, process)
        for gpu in gpus_of(job, process):
            if gpu.utilisation_percent is not None:
                number = visible.index(gpu) if gpu in visible and _numbers_hold(machine, process) else None
                alike.setdefault(state_of(gpu), {})[process.host, gpu.index] = gpu, number
    return tuple(
        f"{_name(found, len(job.evidence.machines) > 1)}: {_readings([gpu for gpu, _ in found.values()], state)}."
        for state in _WORDS
        if (found := alike.get(state))
    )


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


def _readings(gpus: list[Gpu], state: GpuState) -> str:
    text = f"{span(gpu.utilisation_percent for gpu in gpus)}%"
    if power := span(gpu.power_w for gpu in gpus):
        limit = span(gpu.power_limit_w for gpu in gpus)
        text += f" at {power} W" + (f" of {limit} W" if limit else "")
    sizes = [(gpu.memory_used_mb or 0, gpu.memory_total_mb) for gpu in gpus if gpu.memory_total_mb]
    used, total = max(sizes, key=lambda size: size[0] / size[1], default=(0, 1))
    full = f"; memory is nearly full ({used:,} of {total:,} MiB)" if used >= _FULL_MEMORY * total else ""
    return text + _WORDS[state] + full
