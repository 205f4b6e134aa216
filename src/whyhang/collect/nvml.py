"""Prints what NVML says, one line at a time. Run as a process of its own, because any call may block for ever."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from whyhang.knowledge.faults import sysfs_bus_id
from whyhang.model import Gpu, Record

_MIB = 1 << 20


class Line(Record, frozen=True):
    """One line of the output, in JSON."""

    facts: dict[str, str] = {}
    asking: int | None = None
    """The GPU that the next calls are about."""
    gpu: Gpu | None = None
    lost: str | None = None
    """Why the driver cannot use `gpu`."""
    failure: str | None = None
    done: bool = False


class _OptionalCalls:
    """Calls of NVML that give None if they fail. MIG has no utilisation, and some cards no power."""

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self.lost: str | None = None
        """Why the driver cannot use the GPU, if a call has said so."""

    def __call__(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except self._nvml.NVMLError as error:
            reasons = {
                self._nvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus",
                self._nvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
            }
            self.lost = self.lost or reasons.get(error.value)
            return None


def _lines(nvml: Any) -> Iterator[Line]:
    nvml.nvmlInit()
    yield Line(facts=_driver_facts(nvml))
    for index in range(nvml.nvmlDeviceGetCount()):
        yield Line(asking=index)
        yield _read_gpu(nvml, index)


def _driver_facts(nvml: Any) -> dict[str, str]:
    facts = {"driver": nvml.nvmlSystemGetDriverVersion()}
    ask = _OptionalCalls(nvml)
    if cuda := ask(nvml.nvmlSystemGetCudaDriverVersion):
        major, rest = divmod(cuda, 1000)  # 12040 is 12.4.
        facts["cuda_driver"] = f"{major}.{rest // 10}"
    return facts


def _read_gpu(nvml: Any, index: int) -> Line:
    ask = _OptionalCalls(nvml)
    handle = ask(nvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return Line(gpu=Gpu(index), lost=ask.lost)
    pci = ask(nvml.nvmlDeviceGetPciInfo, handle)
    rates = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    power_mw = ask(nvml.nvmlDeviceGetPowerUsage, handle)
    limit_mw = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    users = ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    gpu = Gpu(
        index,
        name=ask(nvml.nvmlDeviceGetName, handle),
        uuid=ask(nvml.nvmlDeviceGetUUID, handle),
        bus_id=sysfs_bus_id(pci.busId) if pci else None,
        utilisation_percent=rates.gpu if rates else None,
        memory_busy_percent=rates.memory if rates else None,
        power_w=None if power_mw is None else power_mw / 1000,
        power_limit_w=limit_mw / 1000 if limit_mw else None,
        memory_used_mb=memory.used // _MIB if memory else None,
        memory_total_mb=memory.total // _MIB if memory else None,
        pids=tuple(sorted({user.pid for user in users or ()})),
        clock_mhz=ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM),
    )
    return Line(gpu=gpu, lost=ask.lost)


def _print(line: Line) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    import pynvml

    try:
        for line in _lines(pynvml):
            _print(line)
    except pynvml.NVMLError as error:
        _print(Line(failure=str(error)))
    _print(Line(done=True))


if __name__ == "__main__":
    main()
