"""The state of this machine's GPUs, from NVML and the kernel log."""

import ctypes
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from whyhang.collect import nvml
from whyhang.knowledge.devices import NO_DRIVER
from whyhang.knowledge.events.gpu import GPU_LOST, XID
from whyhang.knowledge.faults import parse_driver_message
from whyhang.model import Event, Gap, Gpu
from whyhang.model.debugging import suppressed
from whyhang.model.text import as_text

WHAT = "GPU state"
RECENT_S = 3600
"""The age of the oldest fault in the kernel log that is reported."""
_EXIT_DEADLINE_S = 0.2
"""How long a killed query may take to end, before it counts as stuck in the driver."""
_MAX_RECORDS = 200_000
_MAX_RECORD_BYTES = 8192
"""The size of one read of /dev/kmsg, which fails if a record does not fit."""
_MAX_MESSAGE_CHARACTERS = 200
_DRIVER_RECORD = re.compile(r"\d+,\d+,(?P<since_boot_us>\d+),[^;]*;(?P<message>NVRM: .*)")
_IF_STUCK = "If nvidia-smi hangs too, the driver or a GPU has failed: look for Xid lines in dmesg."
_IF_FAILED = "See what nvidia-smi says on this machine."

_unkillable: list[subprocess.Popen[bytes]] = []
"""Earlier queries that are asleep in the driver. No other is started while one is."""


class GpuReport(NamedTuple):
    """What could be read of this machine's GPUs."""

    gpus: tuple[Gpu, ...]
    events: tuple[Event, ...]
    """Recent faults."""
    facts: dict[str, str]
    """The versions of the driver."""
    gaps: tuple[Gap, ...]


def read_gpus(deadline_s: float) -> GpuReport:
    """Return what NVML and the kernel log say within `deadline_s`."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return GpuReport(gpus=(), events=(), facts={}, gaps=(NO_DRIVER,))
    lines, gap = _ask_nvml(deadline_s)
    gpus = []
    events = []
    facts: dict[str, str] = {}
    for line in lines:
        facts |= line.facts
        if line.gpu:
            gpus.append(line.gpu)
        if line.gpu and line.lost:
            events.append(_lost(line.gpu, line.lost))
    with suppressed(OSError):  # Most systems let only root read the kernel log.
        events += read_faults(_kernel_log(), time.monotonic())
    return GpuReport(gpus=tuple(gpus), events=tuple(events), facts=facts, gaps=(gap,) if gap else ())


def _ask_nvml(deadline_s: float) -> tuple[list[nvml.Line], Gap | None]:
    """Return the lines that the query has printed, and why they are not all."""
    _unkillable[:] = [child for child in _unkillable if child.poll() is None]
    if _unkillable:
        return [], Gap(WHAT, "the NVIDIA driver has still not answered an earlier query", _IF_STUCK)
    try:
        output, timed_out = _run_nvml(deadline_s)
    except OSError as error:
        return [], Gap(WHAT, f"cannot start the query ({error.strerror})")
    lines = []
    for text in output.splitlines():
        with suppressed(msgspec.DecodeError):  # The driver prints warnings of its own.
            lines.append(msgspec.json.decode(text, type=nvml.Line))
    return lines, _gap_in(lines, timed_out, deadline_s)


def _gap_in(lines: Sequence[nvml.Line], timed_out: bool, deadline_s: float) -> Gap | None:
    for line in lines:
        if line.failure:
            return _gap_of_failure(line.failure)
    last = lines[-1] if lines else nvml.Line()
    if last.done:
        return None
    about = "" if last.asking is None else f" about GPU {last.asking}"
    if timed_out:
        why = f"the NVIDIA driver did not answer{about} within {deadline_s:.3g} s"
        return Gap(WHAT, why, remedy=_IF_STUCK, kind="driver_stuck")
    return Gap(WHAT, f"the query{about} crashed", _IF_FAILED)


def _gap_of_failure(failure: str) -> Gap:
    if failure == "Driver Not Loaded":
        return NO_DRIVER
    why = f'NVML says "{failure}"'
    if "mismatch" in failure:
        return Gap(WHAT, why, remedy=_IF_FAILED, kind="driver_mismatch")
    return Gap(WHAT, why, _IF_FAILED)


def _run_nvml(deadline_s: float) -> tuple[bytes, bool]:
    """Return what the query has printed, and whether it ran out of time."""
    search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path if folder)
    child = subprocess.Popen(
        [sys.executable, "-m", nvml.__name__],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",  # So that no module of the user's shadows one of ours.
        env=os.environ | {"PYTHONPATH": search_path},
    )
    try:
        output, _ = child.communicate(timeout=deadline_s)
        return output, False
    except subprocess.TimeoutExpired as late:
        return late.output or b"", True
    finally:
        child.kill()
        if child.stdout:
            child.stdout.close()
        try:
            child.wait(_EXIT_DEADLINE_S)
        except subprocess.TimeoutExpired:  # Asleep in the driver, where no signal reaches it.
            _unkillable.append(child)


def _lost(gpu: Gpu, why: str) -> Event:
    return Event(GPU_LOST.name, f"GPU {gpu.index} {why}.", values={"bus_id": gpu.bus_id or "", "index": str(gpu.index)})


def _kernel_log() -> Iterator[str]:
    descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    try:
        for _ in range(_MAX_RECORDS):
            with suppressed(BrokenPipeError):  # The record was overwritten; the next read goes on.
                yield as_text(os.read(descriptor, _MAX_RECORD_BYTES))
    except BlockingIOError:
        return
    finally:
        os.close(descriptor)


def read_faults(records: Iterable[str], now_s: float) -> list[Event]:
    """Return the latest of each recent fault of each GPU, from records of /dev/kmsg. `now_s` counts from boot."""
    latest: dict[tuple[str, str | None], Event] = {}
    for text in records:
        record = _DRIVER_RECORD.match(text)
        if record is None:
            continue
        age_s = max(now_s - int(record["since_boot_us"]) / 1e6, 0)
        values = parse_driver_message(record["message"])
        if values is None or age_s > RECENT_S:
            continue
        values["age_s"] = f"{age_s:.0f}"
        event_type = XID if "code" in values else GPU_LOST
        message = record["message"][:_MAX_MESSAGE_CHARACTERS]
        latest[values["bus_id"], values.get("code")] = Event(event_type.name, message, values=values)
    return list(latest.values())
