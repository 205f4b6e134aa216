"""How processes and GPUs fail: exit statuses, NVIDIA's Xid codes, and the bus ids by which the kernel names a GPU."""

import re
import signal
from dataclasses import dataclass
from typing import Literal

from whyhang.knowledge.words import Words

# Exit statuses are as `subprocess` gives them: the negative of the signal that ended the process.
SENT_BY_LAUNCHERS = frozenset({-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP})
"""The statuses of a process that was told to end."""
CRASHES = frozenset({-signal.SIGKILL, -signal.SIGBUS, -signal.SIGSEGV, -signal.SIGILL, -signal.SIGFPE})
"""The statuses of a process that crashed, or was killed outright."""
ABORTED = -signal.SIGABRT
"""The status of a crash, of a waiting rank that NCCL's watchdog ended, and of one that received too much on gloo."""
WORKER_CRASHES = CRASHES | {ABORTED}
"""The statuses for which a process that is no rank stays in the evidence after it has ended."""

_C_LIBRARY_SIGNALS = (32, 33)
NO_WAKE_UPS = frozenset(
    {
        *(-status for status in CRASHES),
        signal.SIGABRT,
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGQUIT,
        signal.SIGTRAP,
        signal.SIGSYS,
        signal.SIGPIPE,
        signal.SIGXCPU,
        signal.SIGXFSZ,
        signal.SIGWINCH,
        signal.SIGCHLD,
        *_C_LIBRARY_SIGNALS,
    }
)
"""Signals whose handlers end no wait: they are for ending, for a child that is examined anyway, or the C library's."""

Repair = Literal["reboot", "reset", "nvlink", "restart"]
REPAIRS: dict[Repair, str] = {
    "restart": "Restart the job. If it comes back on any GPU, suspect a kernel: rerun with CUDA_LAUNCH_BLOCKING=1.",
    "reset": "Reset the GPU (`nvidia-smi --gpu-reset`) or reboot. If it comes back, take the node out of service.",
    "reboot": "Reboot the host, and check that GPU's power, cooling and PCIe seating. Until then, run on other nodes.",
    "nvlink": "Check `nvidia-smi nvlink --errorcounters`, reset the GPUs, and run on other nodes if it comes back.",
}
"""The next step for each repair."""


@dataclass(frozen=True)
class Xid:
    """What a code of NVIDIA's driver means."""

    fault: str
    """A short name, which several codes may share."""
    repair: Repair
    """The least that mends it. A program's own bug can raise the codes that a restart mends."""
    description: str
    """What the GPU did, as the rest of a sentence about it."""


XID_OFF_THE_BUS = 79
XIDS = {
    XID_OFF_THE_BUS: Xid("off_the_bus", "reboot", "has fallen off the bus"),
    48: Xid("double_bit", "reset", "had a double-bit ECC error"),
    95: Xid("uncontained", "reset", "had an uncontained memory error"),
    140: Xid("unrecovered", "reset", "had an unrecovered ECC error"),
    64: Xid("remap", "reset", "failed to remap a bad memory row"),
    74: Xid("nvlink", "nvlink", "had an NVLink error"),
    144: Xid("nvlink", "nvlink", "had an NVLink error"),
    145: Xid("nvlink", "nvlink", "had an NVLink error"),
    149: Xid("nvlink", "nvlink", "had an NVLink error"),
    119: Xid("gsp", "reset", "has GSP firmware that does not answer"),
    120: Xid("gsp", "reset", "has GSP firmware that does not answer"),
    62: Xid("controller", "reset", "has a halted micro-controller"),
    109: Xid("context_switch", "reset", "timed out in a context switch"),
    143: Xid("initialisation", "reset", "failed to initialise"),
    94: Xid("contained", "restart", "had a contained memory error"),
    8: Xid("stopped", "restart", "stopped processing"),
    13: Xid("exception", "restart", "raised an exception in a kernel"),
    31: Xid("page_fault", "restart", "had a memory page fault"),
    32: Xid("command_stream", "restart", "was sent a corrupt command stream"),
}
"""Codes from NVIDIA's Xid catalogue, gravest first."""
XIDS_WITHOUT_CAUSE = frozenset({43, 45, 63, 92, 154})
"""Codes that only follow another fault, or record a repair."""
WORDS = {
    **{f"xid_{xid.fault}": Words(summary=xid.description) for xid in XIDS.values()},
    **{f"repair_{repair}": Words(next_steps=[step]) for repair, step in REPAIRS.items()},
    "exclude": Words(
        next_steps=['Under Slurm, keep the next run off the faulty hardware with `--exclude={{ names.whole(",") }}`.']
    ),
    "exclude_link": Words(
        next_steps=[
            "Under Slurm, keep the next run off "
            "{% if number > 1 %}both ends of the link{% else %}the end that the failed links share{% endif %}: "
            '{% if names %}`--exclude={{ names.whole(",") }}`{% if parts %}, and {% endif %}{% endif %}'
            '{% if parts %}exclude the node at {{ parts | join(" and that at ") }}{% endif %}.'
        ]
    ),
    "address": Words(summary="{{ names }}"),
}
"""The words of the faults and their repairs, by `Fact.kind`."""

_DOMAIN = r"[0-9A-Fa-f]{4,8}:"
_BUS_AND_DEVICE = r"[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}(?:\.\d)?"
BUS_ID = rf"(?P<bus_id>(?:{_DOMAIN})?{_BUS_AND_DEVICE})"
"""A pattern for a PCI address in a paste, where the domain may be left out."""
_WHOLE_BUS_ID = rf"(?P<bus_id>{_DOMAIN}{_BUS_AND_DEVICE})"
_XID_MESSAGE = re.compile(rf"Xid \((?:PCI:)?{_WHOLE_BUS_ID}[^)]*\): (?P<code>\d+)(?:, pid=(?P<pid>\d+))?")
_OFF_THE_BUS_MESSAGE = re.compile(rf"{_WHOLE_BUS_ID}.*fallen off the bus")


def parse_driver_message(message: str) -> dict[str, str] | None:
    """Return the fields of the fault that one whole `NVRM:` message of the kernel reports, if it reports one.

    There is always a `bus_id`, as sysfs writes it. An Xid has a `code` and may have a `pid`. A GPU that has fallen off
    the bus has neither.
    """
    match = _XID_MESSAGE.search(message) or _OFF_THE_BUS_MESSAGE.search(message)
    if match is None:
        return None
    fields = {name: value for name, value in match.groupdict().items() if value}
    fields["bus_id"] = sysfs_bus_id(match["bus_id"])
    return fields


def sysfs_bus_id(text: str) -> str:
    """Return a bus id as sysfs writes it, `0000:3b:00.0`. NVML has a longer domain, and the kernel log no function."""
    domain, _, rest = text.lower().partition(":")
    if "." not in rest:
        rest += ".0"
    return f"{domain[-4:]}:{rest}"


def bus_of(bus_id: str | None) -> str:
    """Return the bus and device, `03:00`, which `0000:03:00.0`, `00000000:03:00.0` and `PCI:0000:03:00` share."""
    without_function = (bus_id or "").lower().partition(".")[0]
    return ":".join(without_function.split(":")[-2:])


def bus_of_nccl(bus_id: str) -> str:
    """Return the same as `bus_of`, for NCCL's `busId`: one hexadecimal number, whose last digit is the function."""
    digits = bus_id.rjust(5, "0")
    return f"{digits[-5:-3]}:{digits[-3:-1]}"
