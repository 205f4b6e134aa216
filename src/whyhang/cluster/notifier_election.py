"""Which node of a job notifies the user: of those that have a notifier, the one with the lowest rank."""

from collections.abc import Sequence

from whyhang.cluster.membership import NodeRanks
from whyhang.cluster.peers import Peer


def is_elected(
    node: str, node_ranks: NodeRanks, *, peers: Sequence[Peer], lost_peers: Sequence[Peer], is_grace_over: bool
) -> bool | None:
    """Whether it falls to this node to notify, or None while it is too early to tell.

    `lost_peers` are as they were last heard in a store that has since gone.
    """

    def precedence(name: str, ranks: NodeRanks) -> tuple[int, str]:
        lowest_rank = ranks.members[0] if ranks.members else node_ranks.world_size
        return lowest_rank, name

    if any(peer.beat.notified and peer.is_of_this_launch for peer in peers):
        return False
    own_precedence = precedence(node, node_ranks)
    ahead = []
    for peer in (*peers, *lost_peers):
        if peer.is_alive and peer.beat.notifies and precedence(peer.name, peer.beat.node_ranks) < own_precedence:
            ahead.append(peer.beat)
    for peer in lost_peers:
        was_about_to = (peer.beat.alarmed or peer.beat.stopping) and peer.beat in ahead
        if peer.beat.notified or was_about_to:
            return False
    if any(beat.alarmed or not is_grace_over for beat in ahead):
        return None
    return True
