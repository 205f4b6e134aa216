"""The readings of GPUs, in words."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from whyhang.knowledge.devices import GpuState, gpus_of, state_of, visible_gpus
from whyhang.model import Gpu, Job, Machine, Process
from whyhang.model.quantities import span
from whyhang.model.ranks import brief_ranks

_NEARLY_FULL_SHARE = 0.95
"""The share of a GPU's memory from which its use is worth a mention."""
_STATE_WORDS: dict[GpuState, str] = {
    "computing": ": computing",
    "waiting": ": waiting, not computing",
    "idle": ": idle",
    "unclear": "",
}
"""What is said of each state, in the order of the sentences."""


class _UsedGpu(NamedTuple):
    host: str | None
    gpu: Gpu
    cuda_number: int | None
    """The number by which its process knows it, as in `cuda:0`, if that can be told."""


def describe_gpus(job: Job, processes: Iterable[Process]) -> tuple[str, ...]:
    """Return one sentence for each state that the processes' GPUs are in."""
    used = _used_gpus(job, processes)
    has_several_nodes = len(job.evidence.machines) > 1
    sentences = []
    for state, words in _STATE_WORDS.items():
        alike = [one for one in used if state_of(one.gpu) == state]
        if alike:
            gpus = [one.gpu for one in alike]
            sentences.append(f"{_name(alike, has_several_nodes)}: {_load(gpus)}{words}{_memory(gpus)}.")
    return tuple(sentences)


def _used_gpus(job: Job, processes: Iterable[Process]) -> list[_UsedGpu]:
    """Return each of the processes' GPUs once, if it has a reading."""
    used: dict[tuple[str | None, int], _UsedGpu] = {}
    for process in processes:
        machine = job.machine(process.host)
        visible = visible_gpus(machine, process)
        for gpu in gpus_of(job, process):
            if gpu.utilisation_percent is None:
                continue
            cuda_number = None
            if gpu in visible and _is_cuda_order_known(machine, process):
                cuda_number = visible.index(gpu)
            used[process.host, gpu.index] = _UsedGpu(process.host, gpu, cuda_number)
    return list(used.values())


def _is_cuda_order_known(machine: Machine, process: Process) -> bool:
    """Whether CUDA's numbers can be told from nvidia-smi's. CUDA counts the fastest card first, nvidia-smi by bus."""
    return (
        len({gpu.name for gpu in machine.gpus}) == 1
        or process.environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or process.environment.get("CUDA_VISIBLE_DEVICES", "").startswith("GPU-")
    )


def _name(used: Sequence[_UsedGpu], with_host: bool) -> str:
    hosts = {one.host for one in used}
    if len(hosts) > 1:
        return f"{len(used):,} GPUs on {len(hosts):,} nodes"

    used = sorted(used, key=lambda one: one.gpu.index)
    indexes = [one.gpu.index for one in used]
    cuda_numbers = [one.cuda_number for one in used]
    noun = "GPUs" if len(used) > 1 else "GPU"
    name = f"{noun} {brief_ranks(indexes)}"
    if None not in cuda_numbers and cuda_numbers != indexes:
        distinct = dict.fromkeys(str(number) for number in cuda_numbers)
        name += f" (cuda:{','.join(distinct)})"
    if with_host and used[0].host:
        name += f" of {used[0].host}"
    return name


def _load(gpus: Sequence[Gpu]) -> str:
    text = f"{span(gpu.utilisation_percent for gpu in gpus)}%"
    if power := span(gpu.power_w for gpu in gpus):
        text += f" at {power} W"
        if limit := span(gpu.power_limit_w for gpu in gpus):
            text += f" of {limit} W"
    return text


def _memory(gpus: Sequence[Gpu]) -> str:
    """Return a clause on the fullest GPU, if that is nearly full."""
    fullest = max(gpus, key=_used_share)
    if _used_share(fullest) < _NEARLY_FULL_SHARE:
        return ""
    return f"; memory is nearly full ({fullest.memory_used_mb:,} of {fullest.memory_total_mb:,} MiB)"


def _used_share(gpu: Gpu) -> float:
    if not gpu.memory_used_mb or not gpu.memory_total_mb:
        return 0.0
    return gpu.memory_used_mb / gpu.memory_total_mb
