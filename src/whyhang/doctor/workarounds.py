"""The settings that are known to get a stuck collective moving, and what each costs."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whyhang.doctor.network_checks import IFNAME
from whyhang.doctor.team import Changes, Member, Team
from whyhang.doctor.trial import Outcome, Trial
from whyhang.model.ranks import name_ranks


class _Setting(NamedTuple):
    variable: str
    value: str
    cost: str


_MAX_INTERFACES = 4
"""The most choices of interface that are tried. Each may take a whole deadline."""
_NO_P2P = _Setting(
    "NCCL_P2P_DISABLE", "1", "GPUs exchange data through host memory: slower on PCIe, much slower on NVLink."
)
_CHEAP = (
    _Setting("NCCL_CUMEM_HOST_ENABLE", "0", "next to none; NCCL goes back to /dev/shm, which should have 1 GiB free."),
    _Setting("NCCL_CUMEM_ENABLE", "0", "NCCL's older allocator, without NVLink SHARP or registered buffers."),
    _Setting("NCCL_NVLS_ENABLE", "0", "large all-reduces over NVSwitch are somewhat slower."),
)
_BETWEEN_NODES = (
    _Setting(
        "NCCL_NET_GDR_LEVEL", "0", "data between nodes is copied through host memory, which lowers the bandwidth."
    ),
    _Setting(
        "NCCL_NET_PLUGIN", "none", "the vendor's network plug-in is not used; on some clouds that leaves only TCP."
    ),
    _Setting("NCCL_NET", "Socket", "nodes talk over TCP instead of InfiniBand or RoCE, often many times slower."),
)
_NO_SHM = _Setting(
    "NCCL_SHM_DISABLE", "1", "GPUs without a direct path talk through the network stack, which is much slower."
)


class Workaround(NamedTuple):
    """A change to one environment variable, on every member."""

    variable: str
    values: Sequence[str | None]
    """The value for each member. None unsets it."""
    cost: str

    @property
    def changes(self) -> Changes:
        return [{self.variable: value} for value in self.values]

    @property
    def commands(self) -> list[str]:
        ranks = defaultdict(list)
        for rank, value in enumerate(self.values):
            line = f"unset {self.variable}" if value is None else f"export {self.variable}={shlex.quote(value)}"
            ranks[line].append(rank)
        return list(ranks) if len(ranks) == 1 else [f"{line}  # {name_ranks(who)}" for line, who in ranks.items()]

    @property
    def brief(self) -> str:
        values = dict.fromkeys(filter(None, self.values))
        return f"{self.variable}={' or '.join(values)}" if values else f"{self.variable} unset"


def workarounds(team: Team, trial: Trial, failure: Outcome) -> Iterator[Workaround]:
    """Yield what to try: the user's own settings first, then the interface, then NCCL's paths one by one."""
    count = len(team.members)
    ifname = IFNAME["gloo" if trial == "gloo" else "nccl"]
    between_nodes = len(team.nodes) > 1 and trial != "replicate"
    for variable in sorted({name for member in team.members for name in member.suspects}):
        is_of_this_backend = variable.startswith("GLOO_") == (trial == "gloo")
        is_tried_below = variable == ifname and between_nodes
        if is_of_this_backend and not is_tried_below:
            yield Workaround(variable, [None] * count, "none, unless it was set for a reason.")
    if between_nodes:
        for names in _interface_choices(team, ifname):
            yield Workaround(ifname, names, "none, unless the nodes also share a faster network.")
    if trial == "gloo":
        return
    # Broken peer-to-peer hangs, and each hang takes a whole deadline; errors are quick, so the cheap cures go first.
    settings = [_NO_P2P, *_CHEAP] if failure.result == "hung" else [*_CHEAP, _NO_P2P]
    if between_nodes:
        settings += _BETWEEN_NODES
    settings.append(_NO_SHM)
    for setting in settings:
        yield Workaround(setting.variable, [setting.value] * count, setting.cost)


def _interface_choices(team: Team, variable: str) -> list[tuple[str, ...]]:
    """Return an interface for each member, several times: the network they met over, then each that they all have."""
    members: Sequence[Member] = team.members
    routes = tuple(filter(None, team.routes()))
    choices = [routes] if len(routes) == len(members) else []
    for name in members[0].interfaces:
        if all(name in member.interfaces for member in members):
            choices.append((name,) * len(members))
    tried = tuple(member.suspects.get(variable) for member in members)
    return [choice for choice in dict.fromkeys(choices) if choice != tried][:_MAX_INTERFACES]
