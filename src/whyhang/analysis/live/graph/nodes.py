"""The nodes of the wait graph."""

import dataclasses
from collections.abc import Sequence

from whyhang.analysis.live.states import FailureSignal
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Frame, Position, State


@dataclasses.dataclass(eq=False, slots=True)
class Node(State):
    targets: list["Node"] = dataclasses.field(default_factory=list)
    """Whatever could end the wait. It takes all of them for an operation, and any one otherwise."""
    leads: list["Node"] = dataclasses.field(default_factory=list)
    """The targets that are worth following to find the bottom."""
    polled: Sequence["Node"] = ()
    """Targets that it is seen to wait for, though they are no leads."""
    stand_ins: Sequence["Node"] = ()
    """For an operation, each target or else its whole process, where another thread could issue what is missing."""
    others: Sequence["Node"] = ()
    """Whatever else could end the wait, by a release, a kill or a signal. Only a proof has to account for them."""
    certain: bool = False
    """The wait was observed, it cannot time out into more work, and `targets` and `others` are complete."""
    operation: "Operation | None" = None
    failure_signal: FailureSignal | None = None

    @classmethod
    def of(cls, state: State) -> "Node":
        seen = state.kind, state.process, state.thread, state.rank, state.wait, state.position, state.basis
        return cls(*seen, state.routine)

    @property
    def needs(self) -> Sequence["Node"]:
        """Those whose work may be work towards the end of the wait."""
        return self.stand_ins or self.targets

    @property
    def enders(self) -> Sequence["Node"]:
        return [*self.needs, *self.others] if self.others else self.needs

    @property
    def is_a_relay(self) -> bool:
        """It is the loop of the tasks that say more, or waits for threads of its own that are in collectives."""
        if self.kind == "event_loop":
            return bool(self.leads)
        is_sure = self.kind == "join" or self.wait.variety == "future"
        return is_sure and bool(self.leads) and all(lead.kind == "collective" for lead in self.leads)

    @property
    def frame(self) -> Frame | None:
        return own_frame(self.stack)


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    position: Position
    waiters: list[Node] = dataclasses.field(default_factory=list)
    rivals: list[int] = dataclasses.field(default_factory=list)
    """Members that gave this number to an operation that cannot pair with it."""
    may_pair: bool = False
    """The rivals' calls differ from it, yet such calls have paired before or have as many bytes. That is no proof."""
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
