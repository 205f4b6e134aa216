"""Prints what NVML says, one line at a time. Run as a process of its own, because any call may block for ever."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from whyhang.model import Gpu, Record


class Line(Record, frozen=True):
    facts: dict[str, str] = {}
    asking: int | None = None
    """The GPU that the next calls are about."""
    gpu: Gpu | None = None
    lost: str | None = None
    """Why the driver cannot use `gpu`."""
    failure: str | None = None
    done: bool = False


def bus_id(text: str) -> str:
    """As sysfs writes it, `0000:3b:00.0`. NVML has a longer domain, and the kernel log no function."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain[-4:]}:{rest}{'' if '.' in rest else '.0'}"


def _lines(nvml: Any) -> Iterator[Line]:
    nvml.nvmlInit()
    facts = {"driver": nvml.nvmlSystemGetDriverVersion()}
    if cuda := _Asker(nvml)(nvml.nvmlSystemGetCudaDriverVersion):
        facts["cuda_driver"] = f"{cuda // 1000}.{cuda % 1000 // 10}"
    yield Line(facts)
    for index in range(nvml.nvmlDeviceGetCount()):
        yield Line(asking=index)
        ask = _Asker(nvml)
        handle = ask(nvml.nvmlDeviceGetHandleByIndex, index)
        gpu = Gpu(index) if handle is None else _gpu(nvml, ask, index, handle)
        yield Line(gpu=gpu, lost=ask.lost)


class _Asker:
    """Each reading is optional: MIG has no utilisation, and some cards no power."""

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self.lost: str | None = None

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


def _gpu(nvml: Any, ask: _Asker, index: int, handle: object) -> Gpu:
    pci = ask(nvml.nvmlDeviceGetPciInfo, handle)
    rates = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    power_mw = ask(nvml.nvmlDeviceGetPowerUsage, handle)
    limit_mw = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    users = ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return Gpu(
        index,
        name=ask(nvml.nvmlDeviceGetName, handle),
        uuid=ask(nvml.nvmlDeviceGetUUID, handle),
        bus_id=bus_id(pci.busId) if pci else None,
        utilisation_percent=rates.gpu if rates else None,
        memory_busy_percent=rates.memory if rates else None,
        power_w=None if power_mw is None else power_mw / 1000,
        power_limit_w=limit_mw / 1000 if limit_mw else None,
        memory_used_mb=memory.used >> 20 if memory else None,
        memory_total_mb=memory.total >> 20 if memory else None,
        pids=tuple(sorted({user.pid for user in users or ()})),
        clock_mhz=ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM),
    )


def _say(line: Line) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    import pynvml

    try:
        for line in _lines(pynvml):
            _say(line)
    except pynvml.NVMLError as error:
        _say(Line(failure=str(error)))
    _say(Line(done=True))


if __name__ == "__main__":
    main()
