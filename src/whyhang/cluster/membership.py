"""Which part of a job a supervisor has, and which supervisors have parts of the same job."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from whyhang.collect.probe_files import Facts
from whyhang.knowledge.stacks import operation_in, waits_for_other_nodes
from whyhang.model import Evidence, Process, Record
from whyhang.model.ranks import format_ranks, parse_ranks

Key = TypeVar("Key")

_ON_THIS_MACHINE = re.compile(r"file:|tcp://(localhost|127\.|\[?::1\b)")


class NodeRanks(Record, frozen=True):
    ranks: str = ""
    world_size: int = 0
    meets: bool = False
    """It has set out to meet other processes. Before that, a rank is only a guess from the environment."""
    joined: bool = False
    address: str | None = None

    @property
    def members(self) -> tuple[int, ...]:
        return parse_ranks(self.ranks)

    @property
    def is_local(self) -> bool:
        return self.address is not None and bool(_ON_THIS_MACHINE.match(self.address))

    @property
    def whole(self) -> bool:
        return 0 < self.world_size <= len(self.members)


def node_ranks_of_probes(facts: Iterable[Facts]) -> NodeRanks:
    ranked = {own.rank: own for own in facts if own.rank is not None}
    size = max((own.world_size or 0 for own in ranked.values()), default=0)
    address = ranked[min(ranked)].address if ranked else None
    joined = any(own.joined for own in ranked.values())
    # A URL may hold a password, and this goes to a shared folder.
    return NodeRanks(format_ranks(ranked), size, bool(ranked), joined, None if "@" in (address or "") else address)


def node_ranks_of(evidence: Evidence) -> NodeRanks:
    ranks = {p.rank: p for p in evidence.observed if p.rank is not None}
    meetings = [ranks[rank].rendezvous for rank in sorted(ranks)]
    joined = any(meeting and meeting.joined for meeting in meetings)
    size = max((process.world_size or 0 for process in ranks.values()), default=0)
    address = next((meeting.address for meeting in meetings if meeting), None)
    return NodeRanks(format_ranks(ranks), size, joined or any(map(_is_meeting, evidence.processes)), joined, address)


def has_ranks_elsewhere(node_ranks: NodeRanks, environment: Mapping[str, str]) -> bool:
    """`environment` is that of one of its ranks."""
    if node_ranks.whole or node_ranks.address is None:
        return False
    if "LOCAL_WORLD_SIZE" in environment and "WORLD_SIZE" in environment:
        return environment["LOCAL_WORLD_SIZE"] != environment["WORLD_SIZE"]
    return node_ranks.joined and not node_ranks.is_local


def _is_meeting(process: Process) -> bool:
    stacks = [thread.stack for thread in process.threads]
    return any(operation_in(stack) not in (None, "backward") or waits_for_other_nodes(stack) for stack in stacks)


def of_one_job(own: NodeRanks, others: Mapping[Key, NodeRanks]) -> list[Key]:
    """Those that share a process group with us. Where two claim a rank, the earlier one has it."""
    fitting = [key for key, node_ranks in others.items() if _fits(own, node_ranks)]
    if own.whole or not (own.meets or any(others[key].meets for key in fitting)):
        return []
    kept, taken = [], set(own.members)
    for key in sorted(fitting, key=lambda key: others[key].address != own.address):
        if taken.isdisjoint(others[key].members):
            kept.append(key)
            taken.update(others[key].members)
    return kept


def _fits(own: NodeRanks, other: NodeRanks) -> bool:
    """Until they have met, settings that differ may be the very fault. Nodes may know the master by different names."""
    if other.whole:
        return False
    ports = {node_ranks.address.rpartition(":")[2] for node_ranks in (own, other) if node_ranks.address}
    return not (own.joined and other.joined) or (own.world_size == other.world_size and len(ports) < 2)
