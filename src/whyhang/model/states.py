"""What a thread or a process is doing, and how we know."""

import dataclasses
from typing import Literal

from whyhang.model.code import Stack
from whyhang.model.history import Call, Pending
from whyhang.model.process import Process, Thread
from whyhang.model.waits import NO_WAIT, Wait, WaitFlag
from whyhang.model.waits import Kind as _Kind

Kind = _Kind | str

WaitKind = Literal[
    "collective", "lock", "join", "signal", "loader", "child", "pipe", "socket", "store", "file_lock", "disk", "prompt",
    "poll", "shutdown", "native", "gil", "device", "running", "unknown", "event_loop", "awaits", "actor", "idle_actor",
]  # fmt: skip
Basis = Literal["observed", "reported", "inferred"]
"""Only what was observed makes a proof: a log reports, and is no snapshot."""
GPU_WAIT = "a GPU sync"
"""The operation of a host that waits for its device, where nothing says what that is running."""
RENDEZVOUS = frozenset({"init_process_group", "new_group"})
TRANSFERS = frozenset({"send", "recv"})


@dataclasses.dataclass(frozen=True, slots=True)
class Position:
    """The operation that a thread, or its device, is waiting in."""

    call: Call
    pending: Pending | None = None
    """None where only the stack says so."""
    peer: int | None = None
    on_device: bool = False
    presumed: bool = False
    """It was issued, but whether it has finished is not known."""
    merely_open: bool = False
    """Nothing shows that this is what the thread waits for."""


@dataclasses.dataclass(eq=False, slots=True)
class State:
    kind: Kind
    process: Process | None = None
    thread: Thread | None = None
    rank: int | None = None
    """Of the process, or of the rank that started it."""
    wait: Wait = NO_WAIT
    position: Position | None = None
    basis: Basis = "observed"
    routine: bool = False
    """It only wakes on a timer, to go round a loop that has no end in sight."""

    def __post_init__(self) -> None:
        self.kind = _Kind(self.kind)

    def has(self, flag: WaitFlag) -> bool:
        """Whether this is a thread or a task outside any collective, whose wait has that flag."""
        return self.kind == self.wait.kind and self.wait.has(flag)

    @property
    def is_vague(self) -> bool:
        """Whether it polls, sleeps or waits for something unknown, so that any work may be what it waits for."""
        if self.has(WaitFlag.VAGUE_WITHOUT_VARIETY) and not self.wait.has_variety:
            return True
        if self.has(WaitFlag.VAGUE_IF_TIMED) and not self.wait.endless:
            return True
        return self.has(WaitFlag.VAGUE)

    @property
    def is_a_task(self) -> bool:
        return self.thread is not None and self.thread.loop is not None

    @property
    def stack(self) -> Stack:
        return self.thread.stack if self.thread else ()
