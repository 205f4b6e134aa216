"""The doctors of one launch. Rank 0 plans each attempt and the others carry out their share; one alone does both."""

import ipaddress
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from whyhang.doctor.interpreter import IMPORT_DEADLINE_S
from whyhang.doctor.launcher import LostTouch, Mailbox
from whyhang.doctor.trial import Order, Outcome, Trial, worst
from whyhang.model import Check, Record
from whyhang.model.debugging import suppressed
from whyhang.model.ranks import name_ranks

Changes = Sequence[Mapping[str, str | None]]
"""The changes to each member's environment. None unsets a variable."""

_ORDER_DEADLINE_S = 86400
"""How long to wait for rank 0's next order. If rank 0 dies its store goes too, and we hear of that at once."""
_REPLY_MARGIN_S = 60
"""How much longer than its attempt a member may take to reply."""
_DISMISSAL_DEADLINE_S = 5
"""How long rank 0 waits for the others to read their dismissal. The store may go with it."""


class Member(Record, frozen=True):
    """What one doctor tells the others of its machine."""

    host: str
    checks: tuple[Check, ...] = ()
    backends: tuple[str, ...] = ()
    devices: int = 0
    """The GPUs that torch sees and that a trial may use."""
    view: tuple[str | None, ...] = ()
    """A value that is equal on tasks of one node that see the same GPUs."""
    interfaces: dict[str, str] = {}
    source: str | None = None
    """The member's own address on the way to the rendezvous."""
    suspects: dict[str, str] = {}
    """The variables that may be worth unsetting."""


class Dismissal(Record, frozen=True, tag=True):
    """Rank 0's last message, with the status that everyone exits with."""

    status: int


class Team:
    """All the doctors of one launch, as rank 0 directs them."""

    def __init__(
        self,
        members: Sequence[Member],
        carry_out: Callable[[Order], Outcome],
        mailbox: Mailbox | None = None,
        name: str = "trial",
    ) -> None:
        self.members = members
        self._carry_out = carry_out
        self._mailbox = mailbox
        self._name = name
        self._order_number = 0
        nodes = defaultdict(list)
        for rank, member in enumerate(members):
            nodes[member.host, tuple(member.interfaces.values())].append(rank)
        self.nodes = list(nodes.values())

    def trials(self) -> list[Trial]:
        nccl = all(member.devices and "nccl" in member.backends for member in self.members)
        gloo = all("gloo" in member.backends for member in self.members)
        trials: list[Trial] = []
        if nccl:
            trials.append("nccl")
        nccl_tests_the_network = nccl and self.size("nccl") > 1  # One GPU alone sends nothing.
        if gloo and not nccl_tests_the_network:
            trials.append("gloo")
        if self.size("replicate") > 0:
            trials.append("replicate")
        return trials

    def size(self, trial: Trial) -> int:
        """Return how many processes a trial starts."""
        return sum(map(len, self._plan(trial)))

    def _plan(self, trial: Trial) -> list[tuple[tuple[int, ...], ...]]:
        """Return, for each member, the GPUs of each process that it starts."""
        plan: list[tuple[tuple[int, ...], ...]] = [()] * len(self.members)
        for node in self.nodes:
            for place, rank in enumerate(node):
                devices = tuple(range(self.members[rank].devices))
                if trial == "gloo":
                    process_count = 2 if len(self.members) == 1 else 1
                    plan[rank] = ((),) * process_count
                elif trial == "replicate":
                    plan[rank] = (devices,) if place == 0 and len(devices) > 1 else ()
                else:  # Tasks that see the same GPUs share them out.
                    peers = [other for other in node if self.members[other].view == self.members[rank].view]
                    plan[rank] = tuple((device,) for device in devices[peers.index(rank) :: len(peers)])
        return plan

    def attempt(self, trial: Trial, timeout_s: float, changes: Changes | None = None) -> Outcome:
        """Have every member carry out its share of a trial, and return the outcome that says most."""
        self._order_number += 1
        plan = self._plan(trial)
        *firsts, size = itertools.accumulate(map(len, plan), initial=0)
        loopback = len(self.nodes) == 1 or trial == "replicate"
        name = f"{self._name}/{self._order_number}"
        orders = [
            Order(
                trial=trial,
                name=name,
                size=size,
                first_rank=first,
                devices=devices,
                changes=dict(changes[rank]) if changes else {},
                timeout_s=timeout_s,
                loopback=loopback,
            )
            for rank, (first, devices) in enumerate(zip(firsts, plan, strict=True))
        ]
        self._send(orders)
        own = self._carry_out(orders[0])
        outcomes = [own, *self._replies(IMPORT_DEADLINE_S + timeout_s + _REPLY_MARGIN_S)]
        if silent := [rank for rank, outcome in enumerate(outcomes) if outcome is None]:
            raise LostTouch(f"In the middle of a trial, {name_ranks(silent)} stopped answering.")
        found = worst(outcomes)
        if self._mailbox and found.result == "failed":
            rank = outcomes.index(found)
            return Outcome("failed", f"{found.detail} (rank {rank}, on {self.members[rank].host})")
        return found

    def _send(self, messages: Sequence[Order | Dismissal]) -> None:
        if self._mailbox:
            self._mailbox.put({f"order/{self._order_number}/{rank}": message for rank, message in enumerate(messages)})

    def _replies(self, wait_s: float) -> list[Outcome]:
        names = [f"reply/{self._order_number}/{rank}" for rank in range(1, len(self.members))]
        return self._mailbox.get(names, Outcome, wait_s) if self._mailbox else []

    def dismiss(self, status: int) -> None:
        self._order_number += 1
        self._send([Dismissal(status)] * len(self.members))
        self._replies(_DISMISSAL_DEADLINE_S)

    def routes(self) -> list[str | None]:
        """Return, for each member, the interface on the network over which the nodes met."""
        sources = {member.source for member in self.members if member.source}
        return [_route(member, sources) for member in self.members]


def _route(member: Member, sources: set[str]) -> str | None:
    """Return a member's interface towards the rendezvous. `sources` are all members' own addresses on the way there."""
    interfaces = {name: ipaddress.ip_interface(address) for name, address in member.interfaces.items()}
    for name, interface in interfaces.items():
        if str(interface.ip) == member.source:
            return name
    # The first node may reach itself over loopback, but shares a network with the others.
    for name, interface in interfaces.items():
        if any(ipaddress.ip_address(source) in interface.network for source in sources):
            return name
    return None


def follow(rank: int, carry_out: Callable[[Order], Outcome], mailbox: Mailbox) -> int:
    """Carry out rank 0's orders until it sends the exit status."""
    order_number = 0
    while True:
        order_number += 1
        (order,) = mailbox.get([f"order/{order_number}/{rank}"], Order | Dismissal, _ORDER_DEADLINE_S)
        if order is None:
            raise LostTouch("Rank 0 stopped answering.")
        if isinstance(order, Dismissal):
            with suppressed(LostTouch):  # Rank 0 leaves as soon as it has read this.
                mailbox.put({f"reply/{order_number}/{rank}": Outcome("passed")})
            return order.status
        mailbox.put({f"reply/{order_number}/{rank}": carry_out(order)})
