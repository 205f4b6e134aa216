"""Xid codes and signals."""

import signal
from typing import Literal

from whyhang.model import Event

Repair = Literal["reboot", "reset", "nvlink", "restart"]
# From NVIDIA's Xid catalogue, gravest first. A program's own bug raises those that a restart mends, too.
XIDS: dict[int, tuple[str, Repair]] = {
    79: ("off_the_bus", "reboot"),
    48: ("double_bit", "reset"),
    95: ("uncontained", "reset"),
    140: ("unrecovered", "reset"),
    64: ("remap", "reset"),
    **dict.fromkeys((74, 144, 145, 149), ("nvlink", "nvlink")),
    **dict.fromkeys((119, 120), ("gsp", "reset")),
    62: ("controller", "reset"),
    109: ("context_switch", "reset"),
    143: ("initialisation", "reset"),
    94: ("contained", "restart"),
    8: ("stopped", "restart"),
    13: ("exception", "restart"),
    31: ("page_fault", "restart"),
    32: ("command_stream", "restart"),
}
XIDS_WITHOUT_CAUSE = frozenset({43, 45, 63, 92, 154})
"""They only follow another fault, or record a repair."""
SENT_BY_LAUNCHERS = frozenset({-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP})
CRASHES = frozenset({-signal.SIGKILL, -signal.SIGBUS, -signal.SIGSEGV, -signal.SIGILL, -signal.SIGFPE})
ABORTED = -signal.SIGABRT
"""NCCL's watchdog does this to a rank that waits, and gloo to one that receives too much. So does a crash."""
NO_WAKE_UPS = frozenset({
    *(-status for status in (*CRASHES, ABORTED)), signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGTRAP,
    signal.SIGSYS, signal.SIGPIPE, signal.SIGXCPU, signal.SIGXFSZ, signal.SIGWINCH, signal.SIGCHLD, 32, 33,
})  # fmt: skip
"""A handler for one of these is for ending, for a child that is looked at anyway, or the C library's own."""


def xid_of(event: Event) -> int:
    """A GPU that is lost to the driver counts as one that has fallen off the bus."""
    return 79 if event.kind == "gpu_lost" else event.number("code") or 0


def bus_of(bus_id: str | None) -> str:
    """`0000:03:00.0`, `00000000:03:00.0` and `PCI:0000:03:00` are one device."""
    return ":".join((bus_id or "").lower().partition(".")[0].split(":")[-2:])
