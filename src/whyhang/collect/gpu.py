"""The state of this machine's GPUs, from NVML and the kernel log."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from whyhang.collect import nvml
from whyhang.model import Event, Gap, Gpu
from whyhang.model.text import as_text

WHAT = "GPU state"
NO_DRIVER = Gap(WHAT, "no NVIDIA driver")
RECENT_S = 3600
_RECORD = re.compile(r"\d+,\d+,(\d+),[^;]*;(NVRM: .*)")
_BUS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?"
_XID = re.compile(rf"Xid \((?:PCI:)?(?P<bus_id>{_BUS})[^)]*\): (?P<code>\d+)(?:, pid=(?P<pid>\d+))?")
_OFF_THE_BUS = re.compile(rf"(?P<bus_id>{_BUS}).*fallen off the bus")

_unkillable: list[subprocess.Popen[bytes]] = []


def read_gpus(deadline_s: float) -> tuple[tuple[Gpu, ...], tuple[Event, ...], dict[str, str], tuple[Gap, ...]]:
    """The GPUs, recent faults, facts about the driver, and what could not be read, all within `deadline_s`."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return (), (), {}, (NO_DRIVER,)
    lines, gap = _ask_nvml(deadline_s)
    gpus = tuple(line.gpu for line in lines if line.gpu)
    facts = {name: value for line in lines for name, value in line.facts.items()}
    events = [_lost(line.gpu, line.lost) for line in lines if line.gpu and line.lost]
    with contextlib.suppress(OSError):  # Most systems let only root read the kernel log.
        events += read_faults(_kernel_log(), time.monotonic())
    return gpus, tuple(events), facts, (gap,) if gap else ()


def _ask_nvml(deadline_s: float) -> tuple[list[nvml.Line], Gap | None]:
    _unkillable[:] = [child for child in _unkillable if child.poll() is None]
    remedy = "If nvidia-smi hangs too, the driver or a GPU has failed: look for Xid lines in dmesg."
    if _unkillable:
        return [], Gap(WHAT, "the NVIDIA driver has still not answered an earlier query", remedy)
    try:
        output, timed_out = _run_nvml(deadline_s)
    except OSError as error:
        return [], Gap(WHAT, f"cannot start the query ({error.strerror})")
    lines = []
    for text in output.splitlines():
        with contextlib.suppress(msgspec.DecodeError):  # The driver prints warnings of its own.
            lines.append(msgspec.json.decode(text, type=nvml.Line))
    if failure := next((line.failure for line in lines if line.failure), None):
        if failure == "Driver Not Loaded":
            return lines, NO_DRIVER
        gap = Gap(WHAT, f'NVML says "{failure}"', "See what nvidia-smi says on this machine.")
        return lines, replace(gap, kind="driver_mismatch") if "mismatch" in failure else gap
    if lines and lines[-1].done:
        return lines, None
    about = f" about GPU {lines[-1].asking}" if lines and lines[-1].asking is not None else ""
    if timed_out:
        return lines, Gap(
            WHAT, f"the NVIDIA driver did not answer{about} within {deadline_s:.3g} s", remedy, "driver_stuck"
        )
    return lines, Gap(WHAT, f"the query{about} crashed", "See what nvidia-smi says on this machine.")


def _run_nvml(deadline_s: float) -> tuple[bytes, bool]:
    child = subprocess.Popen(
        [sys.executable, "-m", nvml.__name__],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",  # So that no module of the user's shadows one of ours.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))},
    )
    try:
        return child.communicate(timeout=deadline_s)[0], False
    except subprocess.TimeoutExpired as late:
        return late.output or b"", True
    finally:
        child.kill()
        if child.stdout:
            child.stdout.close()
        try:
            child.wait(0.2)
        except subprocess.TimeoutExpired:  # Asleep in the driver, where no signal reaches it.
            _unkillable.append(child)


def _lost(gpu: Gpu, why: str) -> Event:
    return Event("gpu_lost", f"GPU {gpu.index} {why}.", values={"bus_id": gpu.bus_id or "", "index": str(gpu.index)})


def _kernel_log() -> Iterator[str]:
    descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    try:
        for _ in range(200_000):
            with contextlib.suppress(BrokenPipeError):  # The record was overwritten; the next read goes on.
                yield as_text(os.read(descriptor, 8192))
    except BlockingIOError:
        return
    finally:
        os.close(descriptor)


def read_faults(records: Iterable[str], now_s: float) -> list[Event]:
    """The latest of each recent fault of each GPU, from records of /dev/kmsg. `now_s` counts from boot."""
    latest: dict[tuple[str, str | None], Event] = {}
    for record in filter(None, map(_RECORD.match, records)):
        age_s = max(now_s - int(record[1]) / 1e6, 0)
        fault = _XID.search(record[2]) or _OFF_THE_BUS.search(record[2])
        if fault and age_s <= RECENT_S:
            values = {name: value for name, value in fault.groupdict().items() if value}
            values |= {"bus_id": nvml.bus_id(fault["bus_id"]), "age_s": f"{age_s:.0f}"}
            kind = "xid" if "code" in values else "gpu_lost"
            latest[values["bus_id"], values.get("code")] = Event(kind, record[2][:200], values=values)
    return list(latest.values())
