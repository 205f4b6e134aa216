"""What one node knows of the others at one moment, as evidence."""

import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.cluster.merge import merge, with_unseen_ranks
from whyhang.cluster.peers import Peer
from whyhang.model import Diagnosis, Evidence, Gap, Machine, Process

_MAX_GAPS = 3


class ClusterView(NamedTuple):
    own: Callable[[Evidence], Evidence] = lambda evidence: evidence
    """Adds what we ourselves observed of them: who they are, and who fell silent."""
    captures: tuple[Evidence, ...] = ()
    spans_nodes: bool = False
    settled: bool = True
    """No node is about to be heard from, or about to be found silent."""
    by_store: bool = False
    """Some captures came through the job's store, which will not keep them."""
    answer: Diagnosis | None = None
    """In a job too large for every node to read every capture, that of the node which has."""
    leader_is_ready: bool = False
    """That node is ready to stop the job."""

    def merged_with(self, evidence: Evidence) -> Evidence:
        if not self.spans_nodes:
            return evidence
        return with_unseen_ranks(replace(merge([self.own(evidence), *self.captures]), ending=evidence.ending))


def view_of(peers: Sequence[Peer], troubles: Sequence[Gap], settled: bool) -> ClusterView:
    heard = [peer for peer in peers if peer.evidence]
    silent = [peer for peer in peers if peer.overlaps and peer.silent_for_s is not None]
    machines, stubs = _fallen_silent(silent, {socket.gethostname(), *(peer.beat.host for peer in heard)})
    gaps = [gap for peer in heard if (gap := _ended_early(peer))][:_MAX_GAPS]

    def own(evidence: Evidence) -> Evidence:
        return replace(
            evidence,
            processes=(*evidence.processes, *stubs),
            machines=(*evidence.machines, *machines),
            gaps=(*gaps, *troubles, *evidence.gaps),
            peers=tuple(peer.name for peer in heard) if heard or silent else None,
        )

    return ClusterView(own, tuple(peer.evidence for peer in heard if peer.evidence), True, settled)


def _fallen_silent(silent: list[Peer], living_hosts: set[str]) -> tuple[list[Machine], list[Process]]:
    machines, stubs = {}, []
    for peer in silent:
        host, node_ranks = peer.name if peer.beat.host in living_hosts else peer.beat.host, peer.beat.node_ranks
        machines[host] = Machine(host, silent_for_s=peer.silent_for_s)
        stubs += [Process(rank, node_ranks.world_size, host) for rank in node_ranks.members]
    return list(machines.values()), stubs


def _ended_early(peer: Peer) -> Gap | None:
    ending = peer.evidence.ending if peer.evidence else None
    if ending is None or ending.stopped_by_whyhang or (peer.beat.node_ranks.joined and not ending.signal):
        return None
    why = f"was asked to end by signal {ending.signal}" if ending.signal else f"ended with status {ending.status}"
    return Gap(f"the job on {peer.beat.host}", f"its command {why}", "Read that node's output.")
