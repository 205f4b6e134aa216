"""How each rank spends its time while the job advances. It holds durations only, so nodes need no common clock."""

from typing import Literal

from msgspec import field

from whyhang.model.code import Frame, Stack
from whyhang.model.record import Record

COMPARED_WINDOWS = 24
"""How many of the latest sample windows are compared. Earlier ones are kept for the picture, ever fewer of them."""
Doing = Literal["", "collective", "backward", "sync", "loader", "thread", "child", "io", "gc"]
"""What a stack is inside. `sync` waits for a device, and `thread` for another thread."""
Reason = Literal["", "loader", "thread", "child", "io", "gc", "core", "device"]


class SampleWindow(Record, frozen=True):
    """A few steps of one rank's training thread. Each plain number from `inside` on is a share of its length."""

    at_s: float
    """The window's start, counted from when the job was first seen to train."""
    length_s: float
    samples: int
    iterations: int = field(name="turns")
    """How often it went round its loop."""
    steps: int | None = None
    inside: dict[Doing, float] = {}
    calls: dict[str, float] | None = None
    """The shares by the kind of system call that it slept in: futex, io, child or sleep."""
    awaits_core: float = 0.0
    gc_share: float = field(default=0.0, name="collecting")
    """The share spent in garbage collection."""
    workers_busy: float | None = None
    """The share in which its loader's workers were busy, where they were sampled."""
    queued: float | None = None
    """The share in which it had issued collectives that had not finished."""
    gpu_busy: float | None = None
    gpu_clock_mhz: int | None = None


class Hotspot(Record, frozen=True):
    """A place where time went, over the sample windows that are compared."""

    stack: Stack
    """The user's frames of the stack."""
    doing: Doing
    where: Literal["trainer", "thread", "worker", "child"]
    share: float


class Pace(Record, frozen=True):
    rank: int
    world_size: int
    on_device: bool = False
    """Whether the rank's collectives are queued, so that its host runs ahead."""
    gpu: str | None = None
    windows: tuple[SampleWindow, ...] = field(default=(), name="spells")
    hotspots: tuple[Hotspot, ...] = field(default=(), name="spots")
    failure: str | None = None
    """The reason why the last window could not be sampled."""


class Straggler(Record, frozen=True):
    ranks: tuple[int, ...]
    share_of_time: float
    at: Frame | None = None
    reason: Reason = ""
    within: Literal["trainer", "thread", "worker", "child"] = "trainer"
    summary: str = ""
