"""Checks of the driver, the libraries on top of it, and the GPUs themselves."""

import os
import re
from collections.abc import Iterable

from whyhang.doctor.host import Host, version_numbers
from whyhang.knowledge.events.gpu import GPU_LOST, XID, xid_of
from whyhang.knowledge.faults import REPAIRS, XIDS, XIDS_WITHOUT_CAUSE
from whyhang.model import Check, Event, Gpu

_FLOORS = {11: "450.80.02", 12: "525.60.13", 13: "580.65.06"}
"""The oldest driver for each major version of CUDA. From CUDA 11, any driver of the same major version will do."""
_PAIRED: dict[tuple[int, ...], str] = {
    (9, 0): "384.81",
    (9, 2): "396.26",
    (10, 0): "410.48",
    (10, 1): "418.39",
    (10, 2): "440.33",
    (11, 0): "450.51.05",
    (11, 1): "455.23",
    (11, 2): "460.27.03",
    (11, 3): "465.19.01",
    (11, 4): "470.42.01",
    (11, 5): "495.29.05",
    (11, 6): "510.39.01",
    (11, 7): "515.43.04",
    (11, 8): "520.61.05",
    (12, 0): "525.60.13",
    (12, 1): "530.30.02",
    (12, 2): "535.54.03",
    (12, 3): "545.23.06",
    (12, 4): "550.54.14",
    (12, 5): "555.42.02",
    (12, 6): "560.28.03",
    (12, 8): "570.26",
    (12, 9): "575.51.03",
    (13, 0): "580.65.06",
}
"""The driver that was released with each version of CUDA."""
_RTX_40_MENDED = (550, 40, 7)
"""The first driver that does not offer the RTX 40 series peer-to-peer copies that never finish."""
_IN_USE_MB = 2048
"""The memory above which a GPU is in use. An idle one shows up to about 1 GiB, for the driver and a desktop."""
_MAX_NAMED_PIDS = 8
_NO_GPU = "No NVIDIA GPU."


def name_gpus(gpus: Iterable[Gpu]) -> str:
    indexes = sorted({gpu.index for gpu in gpus})
    noun = "GPUs" if len(indexes) > 1 else "GPU"
    return f"{noun} {','.join(map(str, indexes))}"


def in_use(gpu: Gpu) -> bool:
    """Whether more of a GPU's memory is taken than an idle one shows."""
    return (gpu.memory_used_mb or 0) > _IN_USE_MB


def driver(host: Host) -> Check:
    installed = host.facts.get("driver")
    cuda = host.version("cuda")[:2]
    if gap := host.gpu_gap:
        if gap.kind == "driver_mismatch":
            finding = "The driver's libraries and its kernel module are of different versions, as after an upgrade."
            return Check("driver", "problem", finding, remedy="Reboot the machine.")
        stuck = gap.kind == "driver_stuck"
        return Check(
            "driver", "problem" if stuck else "unknown", f"Cannot read the GPUs: {gap.why}.", remedy=gap.remedy
        )
    if not installed:
        return Check("driver", "skipped", "No NVIDIA driver.")
    if not cuda:
        return Check("driver", "unknown", f"Driver {installed}; which CUDA runtime the job uses is not known.")
    runtime = f"CUDA {host.versions['cuda']}"
    have = version_numbers(installed)
    paired = _PAIRED.get(cuda)
    supported = version_numbers(host.facts.get("cuda_driver", ""))
    # With a forward-compatibility package, the driver supports a newer CUDA than its own number says.
    if supported >= cuda or (paired and have >= version_numbers(paired)):
        return Check("driver", "ok", f"Driver {installed} fully supports {runtime}: its age is ruled out as a cause.")
    floor = _FLOORS.get(cuda[0], paired)
    if (cuda[0] >= 11 and supported[:1] == cuda[:1]) or (floor and have >= version_numbers(floor)):
        finding = f"Driver {installed} is older than {runtime} but runs it, being of the same major version."
        return Check("driver", "ok", finding)
    if not floor and not supported:
        return Check("driver", "unknown", f"Which driver {runtime} needs is not known; this one is {installed}.")
    needs = f", which needs {floor}" if floor else ""
    finding = f"Driver {installed} is too old for {runtime}{needs}."
    older = f"CUDA {host.facts['cuda_driver']} or older" if supported else "an older CUDA"
    return Check("driver", "problem", finding, remedy=f"Upgrade the driver, or install a torch built for {older}.")


def versions(host: Host) -> Check:
    if "torch" not in host.versions:
        return Check("versions", "unknown", "The version of torch is not known.")
    names = {"torch": "torch", "cuda": "CUDA", "hip": "ROCm", "nccl": "NCCL", "python": "Python"}
    found = ", ".join(f"{name} {host.versions[key]}" for key, name in names.items() if key in host.versions) + "."
    if host.gpus and "+cpu" in host.versions["torch"]:
        finding = f"{found} This build cannot use the machine's GPUs."
        return Check("versions", "warning", finding, remedy="Install a CUDA build of torch.")
    if "nccl" in host.versions and host.version("torch") < (1, 10):
        finding = f"{found} In this torch a stuck NCCL collective waits for ever by default."
        return Check(
            "versions", "warning", finding, remedy="Start jobs with `whyhang run --on-hang stop`, or upgrade torch."
        )
    return Check("versions", "ok", found)


def geforce(host: Host) -> Check:
    cards = [gpu for gpu in host.visible_gpus if re.search(r"GeForce|RTX [45]0[5-9]0", gpu.name or "")]
    if len(cards) < 2:
        return Check("geforce", "skipped", "Fewer than two GeForce cards.")
    what = f"{len(cards)} x {cards[0].name}"
    if host.setting("NCCL_P2P_DISABLE") == "1" or host.setting("NCCL_P2P_LEVEL") in ("LOC", "0"):
        return Check("geforce", "ok", f"{what}, with peer-to-peer copies switched off.")
    series = {_rtx_series(gpu) for gpu in cards}
    remedy = "If the first collective hangs: export NCCL_P2P_DISABLE=1"
    if "40" in series and version_numbers(host.facts.get("driver", "")) < _RTX_40_MENDED:
        finding = f"{what}: before 550.40.07 the driver offers these cards peer-to-peer copies that never finish."
        return Check("geforce", "warning", finding, remedy=remedy)
    if "50" in series:
        return Check("geforce", "warning", f"{what}: peer-to-peer copies have hung on this series.", remedy=remedy)
    return Check("geforce", "ok", f"{what}: no peer-to-peer fault is known for this driver.")


def _rtx_series(gpu: Gpu) -> str | None:
    match = re.search(r"RTX ([45]0)[5-9]0", gpu.name or "")
    return match[1] if match else None


def _repair_for(event: Event) -> str | None:
    known = XIDS.get(xid_of(event))
    return known.repair if known else None


def xid(host: Host) -> Check:
    faults = [event for event in host.events if XID.matches(event) or GPU_LOST.matches(event)]
    if not faults and not host.gpus:
        return Check("xid", "skipped", _NO_GPU)
    for repair in ("reboot", "reset", "nvlink"):
        if grave := [event for event in faults if _repair_for(event) == repair]:
            return Check("xid", "problem", _describe_faults(host, grave), remedy=REPAIRS[repair])
    if other := [event for event in faults if xid_of(event) not in XIDS_WITHOUT_CAUSE]:
        remedy = "Most often a program's own fault. If it recurs on one GPU under different programs, suspect that GPU."
        return Check("xid", "warning", _describe_faults(host, other), remedy=remedy)
    if faults:
        return Check("xid", "ok", f"{_describe_faults(host, faults)} That alone is no fault of the GPU.")
    try:
        os.close(os.open(host.root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return Check("xid", "unknown", "The kernel log may not be read here.", remedy="sudo dmesg | grep Xid")
    return Check("xid", "ok", "No Xid error in the last hour.")


def _describe_faults(host: Host, events: Iterable[Event]) -> str:
    names = {gpu.bus_id: f"GPU {gpu.index}" for gpu in host.gpus}
    sentences = []
    for event in events:
        bus_id = event.values.get("bus_id", "")
        gpu = names.get(bus_id, f"GPU at {bus_id}")
        when = f", {int(event.values['age_s']) // 60} min ago" if "age_s" in event.values else ""
        if XID.matches(event):
            sentences.append(f"Xid {xid_of(event)} on {gpu}{when}.")
        else:
            sentences.append(event.text if "index" in event.values else f"{gpu} fell off the bus{when}.")
    return " ".join(dict.fromkeys(sentences))


def holders(host: Host) -> Check:
    if not host.visible_gpus:
        return Check("gpu_holders", "skipped", _NO_GPU)
    held = [gpu for gpu in host.visible_gpus if gpu.pids]
    pids = sorted({pid for gpu in held for pid in gpu.pids})
    if not pids:
        if full := [gpu for gpu in host.visible_gpus if in_use(gpu)]:
            finding = f"Memory is in use on {name_gpus(full)}, by no process that can be seen from here."
            return Check(
                "gpu_holders", "warning", finding, remedy="Run nvidia-smi outside the container to see whose it is."
            )
        return Check("gpu_holders", "ok", "No process holds a GPU.")
    named = ", ".join(_describe_process(host, pid) for pid in pids[:_MAX_NAMED_PIDS])
    if len(pids) > _MAX_NAMED_PIDS:
        named += ", ..."
    remedy = "End those that an earlier run of yours left behind, or choose free GPUs with CUDA_VISIBLE_DEVICES."
    return Check("gpu_holders", "warning", f"{name_gpus(held)} held by {named}.", remedy=remedy)


def _describe_process(host: Host, pid: int) -> str:
    stat = re.match(r"\d+ \((?P<name>.*)\) (?P<state>\S) (?P<parent>\d+)", host.read(f"proc/{pid}/stat") or "", re.S)
    if not stat:
        return f"pid {pid}"
    traits = [stat["name"]] if stat["name"] else []
    if stat["state"] in "Tt":
        traits.append("suspended")
    if stat["parent"] == "1":
        traits.append("orphaned")
    return f"pid {pid} ({', '.join(traits)})"
