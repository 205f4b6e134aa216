"""What a thread or a process is doing, and how we know."""

import dataclasses
from typing import Literal, NamedTuple

from whyhang.model.code import Stack
from whyhang.model.history import Call, Pending
from whyhang.model.process import Process, Thread

WaitKind = Literal[
    "collective", "lock", "join", "signal", "loader", "child", "pipe", "socket", "store", "file_lock", "disk", "prompt",
    "poll", "shutdown", "native", "gil", "device", "running", "unknown", "event_loop", "awaits", "actor", "idle_actor",
]  # fmt: skip
Kind = WaitKind | Literal["process", "exited", "stopped", "silent", "unseen", "operation", "victim", "origin", "sign"]
"""A thread's wait; a process as a whole; a rank that nobody saw; an operation; and see `graph/aftermath.py`."""
Basis = Literal["observed", "reported", "inferred"]
"""Only what was observed makes a proof: a log reports, and is no snapshot."""
GPU_WAIT = "a GPU sync"
"""The operation of a host that waits for its device, where nothing says what that is running."""
RENDEZVOUS = frozenset({"init_process_group", "new_group"})
TRANSFERS = frozenset({"send", "recv"})


class Wait(NamedTuple):
    kind: WaitKind
    variety: str = ""
    """A finer kind, where that has words or a remedy of its own."""
    target: str = ""
    """The name of the lock, or the path."""
    endless: bool = False
    """No time-out will end it."""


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
    wait: Wait = Wait("unknown")  # noqa: RUF009
    position: Position | None = None
    basis: Basis = "observed"
    routine: bool = False
    """It only wakes on a timer, to go round a loop that has no end in sight."""

    @property
    def is_a_task(self) -> bool:
        return self.thread is not None and self.thread.loop is not None

    @property
    def stack(self) -> Stack:
        return self.thread.stack if self.thread else ()
