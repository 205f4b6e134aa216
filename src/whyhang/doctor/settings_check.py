"""The check for NCCL, gloo and CUDA variables that are known to hang jobs or to hide why they hang."""

import re

from whyhang.doctor.host import Host
from whyhang.model import Check

_FORCED = (r".+", "overrides NCCL's own choice, and hangs the job if the ranks do not all have it")
_NO_ABORT = ("0", "makes a failed collective wait for ever instead of ending the job")
_BLOCKING = ("1", "makes every collective block, and turns off the watchdog's reports")
_RISKS = {
    "CUDA_LAUNCH_BLOCKING": ("1", "slows every kernel, and can deadlock NCCL"),
    "NCCL_ALGO": _FORCED,
    "NCCL_PROTO": _FORCED,
    "NCCL_COMM_ID": (r".+", "gives every communicator one address, so that a second group can hang"),
    "NCCL_P2P_LEVEL": (r"SYS|[4-9]", "forces peer-to-peer copies between CPU sockets, where many boards stall"),
    "NCCL_NET_GDR_LEVEL": (r"SYS|[4-9]", "forces GPUDirect between CPU sockets, where many boards stall"),
    "NCCL_LAUNCH_MODE": ("GROUP", "is deprecated, and launches kernels in a way that torch does not expect"),
    "NCCL_IB_TIMEOUT": (r"0|3[2-9]|[4-9]\d|\d{3,}", "makes InfiniBand wait for ever for a lost packet"),
    "NCCL_ASYNC_ERROR_HANDLING": _NO_ABORT,
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": _NO_ABORT,
    "NCCL_BLOCKING_WAIT": _BLOCKING,
    "TORCH_NCCL_BLOCKING_WAIT": _BLOCKING,
    "TORCH_NCCL_ENABLE_MONITORING": ("0", "lets a job with a stuck watchdog hang for ever"),
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL", "adds a gloo collective before every collective"),
    "GLOO_DEVICE_TRANSPORT": (r"(?!TCP$).+", "asks for a transport that most builds of torch lack"),
}


def risky_settings(host: Host) -> dict[str, str]:
    """Each risky variable that is set, with a sentence on why."""
    return {
        name: f"{name}={value} {why}."
        for name, (pattern, why) in _RISKS.items()
        if (value := host.setting(name)) and re.fullmatch(pattern, value, re.I)
    }


def settings(host: Host) -> Check:
    risky = risky_settings(host)
    visible = host.environment.get("CUDA_VISIBLE_DEVICES", "")
    devices = [name.strip() for name in visible.split(",") if name.strip()]
    if host.gpus and visible != "-1" and len(devices) > len(host.visible_gpus) and "MIG-" not in visible:
        known = ",".join(str(gpu.index) for gpu in host.gpus)
        finding = f"CUDA_VISIBLE_DEVICES={visible} names a GPU twice, or one that is not among {known}."
        remedy = "Name each GPU once in CUDA_VISIBLE_DEVICES, as nvidia-smi numbers them."
        return Check("settings", "problem", " ".join([finding, *risky.values()]), remedy)
    if not risky:
        return Check("settings", "ok", "No risky NCCL, gloo or CUDA variable is set.")
    where = "" if all(name in host.environment for name in risky) else " (see ~/.nccl.conf and /etc/nccl.conf too)"
    return Check("settings", "warning", " ".join(risky.values()), f"Unless you need it, unset {' '.join(risky)}{where}")
