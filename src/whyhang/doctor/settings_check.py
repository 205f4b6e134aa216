"""The check for NCCL, gloo and CUDA variables that are known to hang jobs or to hide why they hang."""

import re
from typing import NamedTuple

from whyhang.doctor.host import Host
from whyhang.knowledge.devices import names_mig_instances, visible_device_names
from whyhang.model import Check


class _Risk(NamedTuple):
    values: str
    """A regular expression for the values that are risky."""
    why: str


_FORCED = _Risk(r".+", "overrides NCCL's own choice, and hangs the job if the ranks do not all have it")
_NO_ABORT = _Risk("0", "makes a failed collective wait for ever instead of ending the job")
_BLOCKING = _Risk("1", "makes every collective block, and turns off the watchdog's reports")
_RISKS = {
    "CUDA_LAUNCH_BLOCKING": _Risk("1", "slows every kernel, and can deadlock NCCL"),
    "NCCL_ALGO": _FORCED,
    "NCCL_PROTO": _FORCED,
    "NCCL_COMM_ID": _Risk(r".+", "gives every communicator one address, so that a second group can hang"),
    "NCCL_P2P_LEVEL": _Risk(r"SYS|[4-9]", "forces peer-to-peer copies between CPU sockets, where many boards stall"),
    "NCCL_NET_GDR_LEVEL": _Risk(r"SYS|[4-9]", "forces GPUDirect between CPU sockets, where many boards stall"),
    "NCCL_LAUNCH_MODE": _Risk("GROUP", "is deprecated, and launches kernels in a way that torch does not expect"),
    "NCCL_IB_TIMEOUT": _Risk(r"0|3[2-9]|[4-9]\d|\d{3,}", "makes InfiniBand wait for ever for a lost packet"),
    "NCCL_ASYNC_ERROR_HANDLING": _NO_ABORT,
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": _NO_ABORT,
    "NCCL_BLOCKING_WAIT": _BLOCKING,
    "TORCH_NCCL_BLOCKING_WAIT": _BLOCKING,
    "TORCH_NCCL_ENABLE_MONITORING": _Risk("0", "lets a job with a stuck watchdog hang for ever"),
    "TORCH_DISTRIBUTED_DEBUG": _Risk("DETAIL", "adds a gloo collective before every collective"),
    "GLOO_DEVICE_TRANSPORT": _Risk(r"(?!TCP$).+", "asks for a transport that most builds of torch lack"),
}


def risky_settings(host: Host) -> dict[str, str]:
    """Return each risky variable that is set, with a sentence on why."""
    risky = {}
    for name, risk in _RISKS.items():
        value = host.setting(name)
        if value and re.fullmatch(risk.values, value, re.I):
            risky[name] = f"{name}={value} {risk.why}."
    return risky


def _names_a_gpu_wrongly(host: Host) -> bool:
    """Whether `CUDA_VISIBLE_DEVICES` names more GPUs than it makes visible. `-1` is the usual way to hide them all."""
    names = [name for name in visible_device_names(host.environment) or () if name]
    if not host.gpus or names == ["-1"] or names_mig_instances(host.environment):
        return False
    return len(names) > len(host.visible_gpus)


def settings(host: Host) -> Check:
    risky = risky_settings(host)
    if _names_a_gpu_wrongly(host):
        visible = host.environment["CUDA_VISIBLE_DEVICES"]
        known = ",".join(str(gpu.index) for gpu in host.gpus)
        finding = f"CUDA_VISIBLE_DEVICES={visible} names a GPU twice, or one that is not among {known}."
        remedy = "Name each GPU once in CUDA_VISIBLE_DEVICES, as nvidia-smi numbers them."
        return Check("settings", "problem", " ".join([finding, *risky.values()]), remedy=remedy)
    if not risky:
        return Check("settings", "ok", "No risky NCCL, gloo or CUDA variable is set.")
    where = "" if all(name in host.environment for name in risky) else " (see ~/.nccl.conf and /etc/nccl.conf too)"
    return Check(
        "settings", "warning", " ".join(risky.values()), remedy=f"Unless you need it, unset {' '.join(risky)}{where}"
    )
