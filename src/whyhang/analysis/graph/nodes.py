"""The nodes of the wait graph."""

import dataclasses

from whyhang.analysis.states import Sign
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Frame, Position, State


@dataclasses.dataclass(eq=False, slots=True)
class Node(State):
    targets: list["Node"] = dataclasses.field(default_factory=list)
    """Whatever could end the wait. It takes all of them for an operation, and any one otherwise."""
    leads: list["Node"] = dataclasses.field(default_factory=list)
    """The targets that are worth following to find the bottom."""
    certain: bool = False
    """The wait was observed, it cannot time out into more work, and `targets` is complete."""
    operation: "Operation | None" = None
    sign: Sign | None = None

    @classmethod
    def of(cls, state: State) -> "Node":
        return cls(state.kind, state.process, state.thread, state.rank, state.wait, state.position, state.basis)

    @property
    def frame(self) -> Frame | None:
        return own_frame(self.stack)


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
