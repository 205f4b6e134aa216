"""What one node knows of the others at one moment, as evidence."""

import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.cluster.merge import merge, with_unseen_ranks
from whyhang.cluster.peers import Peer
from whyhang.model import Diagnosis, Evidence, Gap, Machine, Process

_MAX_GAPS = 3
"""How many nodes that ended early a report names."""


class ClusterView(NamedTuple):
    with_peer_facts: Callable[[Evidence], Evidence] = lambda evidence: evidence
    """Add to our own evidence what we observed of the other nodes: who they are, and who fell silent."""
    captures: tuple[Evidence, ...] = ()
    spans_nodes: bool = False
    settled: bool = True
    """No node is about to be heard from, or about to be found silent."""
    by_store: bool = False
    """Some captures came through the job's store, which will not keep them."""
    answer: Diagnosis | None = None
    """The diagnosis of rank 0's node, in a job too large for every node to read every capture."""
    leader_is_ready: bool = False
    """The node that gave `answer` is ready to stop the job."""

    def merged_with(self, own: Evidence) -> Evidence:
        """Return the evidence of the whole job: our own, and the other nodes' captures."""
        if not self.spans_nodes:
            return own
        merged = merge([self.with_peer_facts(own), *self.captures])
        return with_unseen_ranks(replace(merged, ending=own.ending))


def view_of(peers: Sequence[Peer], failures: Sequence[Gap], settled: bool) -> ClusterView:
    """Return the view of these peers. `failures` are those of the folder or the store."""
    heard = [peer for peer in peers if peer.evidence]
    silent = [peer for peer in peers if peer.is_of_this_launch and peer.silent_for_s is not None]
    living_hosts = {socket.gethostname(), *(peer.beat.host for peer in heard)}
    machines, stubs = _describe_silent(silent, living_hosts)
    early_endings = []
    for peer in heard:
        gap = _gap_for_an_early_end(peer)
        if gap:
            early_endings.append(gap)

    def with_peer_facts(evidence: Evidence) -> Evidence:
        return replace(
            evidence,
            processes=(*evidence.processes, *stubs),
            machines=(*evidence.machines, *machines),
            gaps=(*early_endings[:_MAX_GAPS], *failures, *evidence.gaps),
            peers=tuple(peer.name for peer in heard) if heard or silent else None,
        )

    captures = tuple(peer.evidence for peer in heard if peer.evidence)
    return ClusterView(with_peer_facts, captures, spans_nodes=True, settled=settled)


def _describe_silent(silent: list[Peer], living_hosts: set[str]) -> tuple[list[Machine], list[Process]]:
    """Return a machine for each silent node, and a process of which nothing is known for each of its ranks."""
    machines = {}
    stubs = []
    for peer in silent:
        # A host on which another supervisor answers is not silent itself.
        host = peer.name if peer.beat.host in living_hosts else peer.beat.host
        machines[host] = Machine(host, silent_for_s=peer.silent_for_s)
        node_ranks = peer.beat.node_ranks
        for rank in node_ranks.members:
            stubs.append(Process(rank, node_ranks.world_size, host))
    return list(machines.values()), stubs


def _gap_for_an_early_end(peer: Peer) -> Gap | None:
    """Return a gap if the node's command ended by a signal, or before its ranks had joined."""
    ending = peer.evidence.ending if peer.evidence else None
    if ending is None or ending.stopped_by_whyhang:
        return None
    if peer.beat.node_ranks.joined and not ending.signal:
        return None
    why = f"was asked to end by signal {ending.signal}" if ending.signal else f"ended with status {ending.status}"
    return Gap(f"the job on {peer.beat.host}", f"its command {why}", "Read that node's output.")
