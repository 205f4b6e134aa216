"""Which part of a job a supervisor has, and which supervisors have parts of the same job."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from whyhang.collect import rendezvous
from whyhang.collect.probe_files import Facts
from whyhang.knowledge.stacks import operation_in, waits_for_other_nodes
from whyhang.model import Evidence, Process, Record
from whyhang.model.ranks import format_ranks, parse_ranks

Key = TypeVar("Key")


class NodeRanks(Record, frozen=True):
    """The ranks that one supervisor has, and how far they have come in meeting the others."""

    ranks: str = ""
    """The ranks, as `format_ranks` writes them."""
    world_size: int = 0
    meets: bool = False
    """Whether they have set out to meet other processes. Before that, a rank is only a guess from the environment."""
    joined: bool = False
    """Whether any of them has a process group."""
    address: str | None = None
    """Where they meet."""

    @property
    def members(self) -> tuple[int, ...]:
        """The ranks, as numbers."""
        return parse_ranks(self.ranks)

    @property
    def is_local(self) -> bool:
        """Whether everyone who meets at the address must be on this machine. Ask it only of this node's ranks."""
        return self.address is not None and rendezvous.is_local(self.address)

    @property
    def whole(self) -> bool:
        """Whether these are all the ranks of their job."""
        return 0 < self.world_size <= len(self.members)


def node_ranks_of_probes(facts: Iterable[Facts]) -> NodeRanks:
    """Return this node's ranks by what their probes say."""
    by_rank = {own.rank: own for own in facts if own.rank is not None}
    if not by_rank:
        return NodeRanks()
    address = by_rank[min(by_rank)].address
    if address and "@" in address:
        address = None  # A URL may hold a password, and this goes to a shared folder.
    return NodeRanks(
        ranks=format_ranks(by_rank),
        world_size=max(own.world_size or 0 for own in by_rank.values()),
        meets=True,
        joined=any(own.joined for own in by_rank.values()),
        address=address,
    )


def node_ranks_of(evidence: Evidence) -> NodeRanks:
    """Return a node's ranks by its evidence."""
    by_rank = {process.rank: process for process in evidence.observed if process.rank is not None}
    in_order = [by_rank[rank] for rank in sorted(by_rank)]
    meetings = [process.rendezvous for process in in_order if process.rendezvous]
    joined = any(meeting.joined for meeting in meetings)
    return NodeRanks(
        ranks=format_ranks(by_rank),
        world_size=max((process.world_size or 0 for process in in_order), default=0),
        meets=joined or any(_is_meeting(process) for process in evidence.processes),
        joined=joined,
        address=meetings[0].address if meetings else None,
    )


def _is_meeting(process: Process) -> bool:
    """Whether any thread of a process waits for other ranks or other nodes."""
    for thread in process.threads:
        if operation_in(thread.stack) not in (None, "backward") or waits_for_other_nodes(thread.stack):
            return True
    return False


def has_ranks_elsewhere(node_ranks: NodeRanks, environment: Mapping[str, str]) -> bool:
    """Whether the job has ranks on other nodes. `environment` is that of one of this node's ranks."""
    if node_ranks.whole or node_ranks.address is None:
        return False
    if "LOCAL_WORLD_SIZE" in environment and "WORLD_SIZE" in environment:
        return not rendezvous.all_on_this_node(environment)
    return node_ranks.joined and not node_ranks.is_local


def of_one_job(own: NodeRanks, others: Mapping[Key, NodeRanks]) -> list[Key]:
    """Return the keys of the supervisors that share a process group with us.

    Where two claim a rank, one with our rendezvous address has it, or else the earlier one.
    """
    fitting = [key for key, node_ranks in others.items() if _may_be_one_job(own, node_ranks)]
    anyone_meets = own.meets or any(others[key].meets for key in fitting)
    if own.whole or not anyone_meets:
        return []
    kept = []
    taken = set(own.members)
    for key in sorted(fitting, key=lambda key: others[key].address != own.address):
        if taken.isdisjoint(others[key].members):
            kept.append(key)
            taken.update(others[key].members)
    return kept


def _may_be_one_job(own: NodeRanks, other: NodeRanks) -> bool:
    if other.whole:
        return False
    if not own.joined or not other.joined:
        return True  # Until they have met, settings that differ may be the very fault.
    # Nodes may know the master by different names, so only the port is compared.
    ports = {node_ranks.address.rpartition(":")[2] for node_ranks in (own, other) if node_ranks.address}
    return own.world_size == other.world_size and len(ports) <= 1
