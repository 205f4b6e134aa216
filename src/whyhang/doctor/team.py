"""The doctors of one launch. Rank 0 plans each attempt and the others carry out their share; one alone does both."""

import contextlib
import ipaddress
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from whyhang.doctor.interpreter import IMPORT_DEADLINE_S
from whyhang.doctor.launcher import LostTouch, Mailbox
from whyhang.doctor.trial import Order, Outcome, Trial, worst
from whyhang.model import Check, Record
from whyhang.model.ranks import name_ranks

Changes = Sequence[Mapping[str, str | None]]
"""To the environment of each member."""

_LONGEST_TURN_S = 86400
"""If rank 0 dies its store goes too, and we hear of that at once."""


class Member(Record, frozen=True):
    host: str
    checks: tuple[Check, ...] = ()
    backends: tuple[str, ...] = ()
    devices: int = 0
    """The GPUs that torch sees and that a trial may use."""
    view: tuple[str | None, ...] = ()
    """Equal on tasks of one node that see the same GPUs."""
    interfaces: dict[str, str] = {}
    source: str | None = None
    """Its address on the way to the rendezvous."""
    suspects: dict[str, str] = {}
    """Its variables that may be worth unsetting."""


class Dismissal(Record, frozen=True, tag=True):
    status: int


class Team:
    def __init__(
        self,
        members: Sequence[Member],
        carry_out: Callable[[Order], Outcome],
        mailbox: Mailbox | None = None,
        name: str = "trial",
    ) -> None:
        self.members, self._carry_out, self._mailbox, self._name = members, carry_out, mailbox, name
        self._turn = 0
        nodes = defaultdict(list)
        for rank, member in enumerate(members):
            nodes[member.host, tuple(member.interfaces.values())].append(rank)
        self.nodes = list(nodes.values())

    def trials(self) -> list[Trial]:
        nccl = all(member.devices and "nccl" in member.backends for member in self.members)
        gloo = all("gloo" in member.backends for member in self.members)
        wanted: dict[Trial, bool] = {
            "nccl": nccl,
            "gloo": gloo and not (nccl and self.size("nccl") > 1),  # One GPU alone sends nothing.
            "replicate": self.size("replicate") > 0,
        }
        return [trial for trial, want in wanted.items() if want]

    def size(self, trial: Trial) -> int:
        return sum(map(len, self._plan(trial)))

    def _plan(self, trial: Trial) -> list[tuple[tuple[int, ...], ...]]:
        """For each member, the GPUs of each process that it starts."""
        plan: list[tuple[tuple[int, ...], ...]] = [()] * len(self.members)
        for node in self.nodes:
            for place, rank in enumerate(node):
                devices = tuple(range(self.members[rank].devices))
                if trial == "gloo":
                    plan[rank] = ((),) * (2 if len(self.members) == 1 else 1)
                elif trial == "replicate":
                    plan[rank] = (devices,) if place == 0 and len(devices) > 1 else ()
                else:  # Tasks that see the same GPUs share them out.
                    peers = [other for other in node if self.members[other].view == self.members[rank].view]
                    plan[rank] = tuple((device,) for device in devices[peers.index(rank) :: len(peers)])
        return plan

    def attempt(self, trial: Trial, timeout_s: float, changes: Changes | None = None) -> Outcome:
        self._turn += 1
        plan = self._plan(trial)
        *firsts, size = itertools.accumulate(map(len, plan), initial=0)
        loopback = len(self.nodes) == 1 or trial == "replicate"
        name = f"{self._name}/{self._turn}"
        orders = [
            Order(trial, name, size, first, devices, dict(changes[rank]) if changes else {}, timeout_s, loopback)
            for rank, (first, devices) in enumerate(zip(firsts, plan, strict=True))
        ]
        self._send(orders)
        own = self._carry_out(orders[0])
        outcomes = [own, *self._replies(IMPORT_DEADLINE_S + timeout_s + 60)]
        if silent := [rank for rank, outcome in enumerate(outcomes) if outcome is None]:
            raise LostTouch(f"In the middle of a trial, {name_ranks(silent)} stopped answering.")
        found = worst(outcomes)
        if self._mailbox and found.result == "failed":
            rank = outcomes.index(found)
            return Outcome("failed", f"{found.detail} (rank {rank}, on {self.members[rank].host})")
        return found

    def _send(self, messages: Sequence[Order | Dismissal]) -> None:
        if self._mailbox:
            self._mailbox.put({f"order/{self._turn}/{rank}": message for rank, message in enumerate(messages)})

    def _replies(self, wait_s: float) -> list[Outcome]:
        names = [f"reply/{self._turn}/{rank}" for rank in range(1, len(self.members))]
        return self._mailbox.get(names, Outcome, wait_s) if self._mailbox else []

    def dismiss(self, status: int) -> None:
        self._turn += 1
        self._send([Dismissal(status)] * len(self.members))
        self._replies(5)  # The store may go with us, so let them read it first.

    def routes(self) -> list[str | None]:
        """For each member, the interface on the network over which the nodes met."""
        sources = {member.source for member in self.members if member.source}

        def route(member: Member) -> str | None:
            networks = {name: ipaddress.ip_interface(address) for name, address in member.interfaces.items()}
            own = [name for name, network in networks.items() if str(network.ip) == member.source]
            # The first node may reach itself over loopback, but shares a network with the others.
            near = (n for n in networks for source in sources if ipaddress.ip_address(source) in networks[n].network)
            return next(itertools.chain(own, near), None)

        return [route(member) for member in self.members]


def follow(rank: int, carry_out: Callable[[Order], Outcome], mailbox: Mailbox) -> int:
    """Carry out rank 0's orders until it sends the exit status."""
    iteration = 0
    while True:
        iteration += 1
        (order,) = mailbox.get([f"order/{iteration}/{rank}"], Order | Dismissal, _LONGEST_TURN_S)
        if order is None:
            raise LostTouch("Rank 0 stopped answering.")
        if isinstance(order, Dismissal):
            with contextlib.suppress(LostTouch):  # Rank 0 leaves as soon as it has read this.
                mailbox.put({f"reply/{iteration}/{rank}": Outcome("passed")})
            return order.status
        mailbox.put({f"reply/{iteration}/{rank}": carry_out(order)})
