"""The nodes of the wait graph."""

import dataclasses
from typing import Literal

from whyhang.analysis.stacks import own_frame
from whyhang.model.code import Frame, Stack
from whyhang.model.history import Call, Pending
from whyhang.model.process import Process, Thread

Kind = Literal[
    # What a thread does.
    "collective", "lock", "join", "signal", "loader", "child", "pipe", "socket", "store", "file_lock", "disk", "prompt",
    "poll", "shutdown", "native", "gil", "device", "running", "unknown",
    # A process as a whole, a rank that nobody saw, and a collective or transfer.
    "process", "exited", "stopped", "silent", "unseen", "operation",
]  # fmt: skip


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    process: Process | None = None
    thread: Thread | None = None
    rank: int | None = None
    """Of the process, or of the rank that started it."""
    what: str = ""
    """What a thread waits for, in words."""
    targets: list["Node"] = dataclasses.field(default_factory=list)
    """Whatever could end the wait. It takes all of them for an operation, and any one otherwise."""
    leads: list["Node"] = dataclasses.field(default_factory=list)
    """The targets that are worth following to find the bottom."""
    certain: bool = False
    """The wait was observed, it cannot time out into more work, and `targets` is complete."""
    position: "Position | None" = None
    operation: "Operation | None" = None

    @property
    def stack(self) -> Stack:
        return self.thread.stack if self.thread else ()

    @property
    def frame(self) -> Frame | None:
        return own_frame(self.stack)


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


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    position: Position
    waiters: list[Node] = dataclasses.field(default_factory=list)
    rivals: list[int] = dataclasses.field(default_factory=list)
    """Members that gave this number to an operation that cannot pair with it."""
    finished_by: list[int] = dataclasses.field(default_factory=list)
    needs_all: bool = True

    @property
    def op(self) -> str:
        return self.position.call.op

    @property
    def group(self) -> str | None:
        return self.position.pending.group if self.position.pending else None

    @property
    def seq(self) -> int | None:
        return self.position.pending.seq if self.position.pending else None

    @property
    def ranks(self) -> list[int]:
        return [waiter.rank for waiter in self.waiters if waiter.rank is not None]
