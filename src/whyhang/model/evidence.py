"""Everything observed of a job. Live jobs, saved runs, logs and dumps all become this."""

from typing import Literal

from msgspec import UNSET, UnsetType

from whyhang.model.call_window import CallWindow
from whyhang.model.code import Package, Snippet, Stack
from whyhang.model.effects import Effect
from whyhang.model.history import Quote
from whyhang.model.pace import Pace
from whyhang.model.process import Process
from whyhang.model.record import Record

GapKind = Literal["stacks", "unheard", "driver_mismatch", "driver_stuck", "pace", "cells", "pairing"]


class Gap(Record, frozen=True, omit_defaults=False):
    """Something that could not be seen."""

    what: str
    why: str
    remedy: str = ""
    kind: GapKind | UnsetType = UNSET
    """The kind of gap, set only where something is decided by it."""


class Gpu(Record, frozen=True):
    index: int
    """The physical index, as nvidia-smi counts."""
    name: str | None = None
    uuid: str | None = None
    bus_id: str | None = None
    utilisation_percent: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    memory_used_mb: int | None = None
    memory_total_mb: int | None = None
    pids: tuple[int, ...] = ()
    memory_busy_percent: int | None = None
    """The share of the time in which its memory was read or written."""
    clock_mhz: int | None = None


class Check(Record, frozen=True, omit_defaults=False):
    """The result of one of `whyhang doctor`'s checks."""

    id: str
    status: Literal["ok", "warning", "problem", "unknown", "skipped"]
    finding: str
    remedy: str = ""


class Machine(Record, frozen=True):
    host: str | None = None
    facts: dict[str, str] = {}
    """The versions of the kernel, the driver and the like, by name."""
    gpus: tuple[Gpu, ...] = ()
    checks: tuple[Check, ...] = ()
    silent_for_s: float | None = None
    """The time since the node was last heard from, if it reported once and then fell silent."""
    packages: tuple[Package, ...] = ()


class Event(Record, frozen=True):
    """Something that a log, the kernel or a driver said, and that is no property of one process."""

    kind: str
    text: str
    rank: int | None = None
    host: str | None = None
    values: dict[str, str] = {}
    quote: Quote | None = None
    stack: Stack = ()

    def number(self, name: str) -> int | None:
        """Return a value as a whole number, or None: saved evidence may hold any text here."""
        value = self.values.get(name, "")
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 30 else None


class Stall(Record, frozen=True):
    """A time without progress, and the limits that the user set on it."""

    quiet_for_s: float
    samples: int
    patience_s: float
    max_quiet_s: float | None = None
    watched_for_s: float = 0.0
    """The time from the first sample to the last."""
    timed_out: bool = False
    """Whether the stall lasted until a collective's own time-out."""


class Recovery(Record, frozen=True, omit_defaults=False):
    """A stall that was reported and then ended."""

    quiet_for_s: float
    reported_as: str
    summary: str
    step: int | None = None


class Ending(Record, frozen=True):
    status: int
    """The command's exit status, negative for a signal."""
    signal: int | None = None
    """The signal from outside that asked the job to end."""
    stopped_by_whyhang: bool = False


class Evidence(Record, frozen=True):
    source: Literal["run", "attach", "dumps", "logs"]
    processes: tuple[Process, ...] = ()
    machines: tuple[Machine, ...] = ()
    command: tuple[str, ...] = ()
    directory: str | None = None
    taken_at: float | None = None
    stall: Stall | None = None
    """The present stall. None while the job advances, and for logs and dumps."""
    ending: Ending | None = None
    recoveries: tuple[Recovery, ...] = ()
    events: tuple[Event, ...] = ()
    snippets: tuple[Snippet, ...] = ()
    gaps: tuple[Gap, ...] = ()
    node: str | None = None
    """The supervisor that took it."""
    peers: tuple[str, ...] | None = None
    """The other supervisors whose evidence was found to be of the same moment of the same job."""
    node_count: int | None = None
    """How many supervisors the scheduler or launcher was told to start."""
    paces: tuple[Pace, ...] = ()
    effects: tuple[Effect, ...] = ()
    call_windows: tuple[CallWindow, ...] = ()
    """The calls around a place where collectives may have paired wrongly."""

    @property
    def observed(self) -> list[Process]:
        """The processes, without the placeholders for the ranks of nodes that fell silent."""
        silent = {machine.host for machine in self.machines if machine.silent_for_s is not None}
        return [process for process in self.processes if process.host not in silent]
