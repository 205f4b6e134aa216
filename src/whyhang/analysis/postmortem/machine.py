"""What NCCL's RAS service, the kernel and pasted tables say of the machine, live or in a log."""

from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of, signal_from
from whyhang.knowledge import programs
from whyhang.knowledge.events.gpu import GPU, IDLE_GPU, SPINNING_GPUS
from whyhang.knowledge.events.host import BLOCKED_TASK, DEFUNCT, IN_KERNEL, MOUNT, MOUNT_SILENT, PS, SUSPENDED
from whyhang.knowledge.events.nccl import RCCL_SETTING
from whyhang.knowledge.events.network import MEMLOCK_LOW
from whyhang.knowledge.events.ras import (
    RAS_AHEAD,
    RAS_BEHIND,
    RAS_DEAD,
    RAS_MISMATCH,
    RAS_MISSING,
    RAS_SEVERAL_BEHIND,
    RAS_STATUS,
    RAS_UNEVEN,
)
from whyhang.model import Event, Fact

_SIGNAL_OF_PS_STATE = {"T": SUSPENDED, "D": IN_KERNEL, "Z": DEFUNCT}
_SPINNING_PERCENT = 95
"""A GPU that waits in one of NCCL's kernels shows as fully used, so at least this much."""
_SPINNING_SHARE_OF_POWER = 0.5
"""A GPU that seems fully used, and draws less than this share of its power limit, is taken to wait."""
_IN_USE_MIB = 200
"""A GPU that holds more memory than this has a process on it."""


def ras_reports(log: Log) -> Iterator[FailureSignal]:
    """Yield the ranks that NCCL's RAS service finds missing, or out of step with the rest."""
    if missing := log.of(RAS_MISSING):
        all_are_dead = all("dead" in event.values for event in missing)
        yield signal_from(RAS_DEAD if all_are_dead else RAS_MISSING, missing, ranks_of(missing))
    if behind := log.of(RAS_BEHIND):
        yield _ranks_behind(log, behind)
    elif events := log.of(RAS_AHEAD) or log.of(RAS_STATUS):
        yield signal_from(RAS_MISMATCH, events)


def _ranks_behind(log: Log, behind: list[Event]) -> FailureSignal:
    ranks = ranks_of(behind)
    ahead = log.of(RAS_AHEAD)
    # A rank held up in one communicator falls behind in its others, and a few ranks ahead make all the rest look late.
    in_several_communicators = len({event.values.get("comm") for event in behind}) > 1
    if ahead or (in_several_communicators and len(ranks) != 1):
        return signal_from(RAS_UNEVEN, [*ahead, *behind])
    # A paste shows one moment, and a running job has some ranks one call behind at any moment.
    is_one_paste = behind[0].quote is not None
    if (is_one_paste and len(ranks) != 1) or log.of(RAS_MISSING):
        return signal_from(RAS_SEVERAL_BEHIND, behind, ranks, worded_as=RAS_BEHIND.name)
    return signal_from(RAS_BEHIND, behind, ranks)


def host_tables(log: Log) -> Iterator[FailureSignal]:
    """Yield what stands out in the output of ps, dmesg and nvidia-smi, and in warnings about the host's settings."""
    for state, signal_type in _SIGNAL_OF_PS_STATE.items():
        if events := [event for event in log.of(PS) if event.values.get("state") == state]:
            yield signal_from(signal_type, events)
    if events := [event for event in log.of(BLOCKED_TASK) if _may_hold_up_the_job(event)]:
        yield signal_from(BLOCKED_TASK, events, worded_as=IN_KERNEL.name)

    latest_by_server = {(event.host, event.values.get("server")): event for event in log.of(MOUNT)}
    if events := [event for event in latest_by_server.values() if "answers" not in event.values]:
        yield signal_from(MOUNT_SILENT, events)
    for setting in (RCCL_SETTING, MEMLOCK_LOW):
        if events := log.of(setting):
            yield signal_from(setting, events[:1])
    if gpus := _gpus_that_wait(log):
        yield gpus


def _may_hold_up_the_job(task: Event) -> bool:
    name = task.values.get("name", "")
    return programs.may_be_of_a_job(name) or programs.is_of_the_gpu_driver(name)


def _gpus_that_wait(log: Log) -> FailureSignal | None:
    """Return the signal of one idle GPU among busy ones, or else of several that only seem busy."""
    gpus = {event.values.get("bus_id"): event for event in log.of(GPU)}.values()
    busy = [gpu for gpu in gpus if (gpu.number("busy") or 0) >= _SPINNING_PERCENT]
    idle = [gpu for gpu in gpus if gpu.number("busy") == 0 and (gpu.number("used") or 0) > _IN_USE_MIB]
    if busy and len(idle) == 1:
        return FailureSignal(IDLE_GPU, [Fact(IDLE_GPU.name, number=len(busy), events=idle + busy)])
    if len(busy) > 1 and all(_draws_little_power(gpu) for gpu in busy):
        return FailureSignal(SPINNING_GPUS, [Fact(SPINNING_GPUS.name, number=len(busy), events=busy)])
    return None


def _draws_little_power(gpu: Event) -> bool:
    return (gpu.number("power") or 0) < (gpu.number("limit") or 0) * _SPINNING_SHARE_OF_POWER
