"""One supervisor's dealings with the others, through a shared folder or the job's store."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from whyhang.cluster import heartbeats, paces
from whyhang.cluster.heartbeats import Beat, HeartbeatWriter
from whyhang.cluster.identity import Identity, by_address
from whyhang.cluster.membership import NodeRanks
from whyhang.cluster.packing import pack
from whyhang.cluster.peers import CAPTURE_SUFFIX, FolderBackend, Peer, PeerTracker
from whyhang.cluster.store_session import StoreSession, by_name, store_of
from whyhang.cluster.view import ClusterView, view_of
from whyhang.collect.deadline import wait_until
from whyhang.model import Diagnosis, Evidence, Gap, Pace
from whyhang.model.storage import write_atomically

GRACE_S = 20.0
_READS_PER_S = 20
_LEAVING_S = 3.0
_GATHERING_S = 8.0
"""Nodes come to the store at different times."""
_RETRY_S = 30.0


class Exchange:
    def __init__(self, root: Path, identity: Identity, node: str, notifies: bool) -> None:
        self._root, self._identity, self._node, self._notifies = Path(os.path.abspath(root)), identity, node, notifies
        self.node_ranks = NodeRanks(meets=identity.one_job)
        self._heartbeat_writer: HeartbeatWriter | None = None
        self._folder: FolderBackend | None = None
        self._tracker: PeerTracker | None = None
        self._store: StoreSession | None = None
        self._followed: tuple[PeerTracker, Peer] | None = None
        self._captures = 0
        self._called_at = self._troubled_at = 0.0
        self._has_met = self._heard_progress = False
        self._open()

    def _open(self) -> None:
        if self._identity.run_id:
            self._folder = FolderBackend(self._root / self._identity.run_id)
            first = Beat(heartbeats.FORMAT, socket.gethostname(), self.node_ranks, notifies=self._notifies)
            self._heartbeat_writer = HeartbeatWriter(self._folder.path / f"{self._node}{heartbeats.SUFFIX}", first)

    def set_ranks(self, node_ranks: NodeRanks, has_ranks_elsewhere: bool = False) -> None:
        """Ranks that have ended and been forgotten keep their seat."""
        if self.node_ranks.joined and not node_ranks.ranks:
            return
        self.node_ranks = replace(node_ranks, meets=node_ranks.meets or self.node_ranks.meets)
        self._set(node_ranks=self.node_ranks)
        if self._heartbeat_writer is None and has_ranks_elsewhere and node_ranks.address:
            self._identity = Identity(by_address(node_ranks.address), True, True)
            self._open()

    @property
    def spans_nodes(self) -> bool:
        """Whether a part of the job is under other supervisors, or under none."""
        node_ranks, identity = self.node_ranks, self._identity
        partial = (
            node_ranks.meets
            and bool(node_ranks.ranks)
            and identity.run_id is not None
            and (node_ranks.joined or not node_ranks.is_local)
        )
        return not node_ranks.whole and (identity.many_nodes or partial or self._has_met)

    @property
    def may_have_peers(self) -> bool:
        return self._heartbeat_writer is not None and not self.node_ranks.whole

    @property
    def is_listening(self) -> bool:
        return self._tracker is not None

    @property
    def shared_name(self) -> str | None:
        """The run id, unless the job has turned out to be ours alone."""
        return self._identity.run_id if self.spans_nodes else None

    @property
    def peers(self) -> list[Peer]:
        in_folder = self._tracker.peers if self._tracker else []
        return by_name(in_folder, self._store.peers) if self._store else in_folder

    @property
    def sees_all_ranks(self) -> bool:
        return (
            len(self.node_ranks.members) + sum(len(p.beat.node_ranks.members) for p in self.peers)
            >= self.node_ranks.world_size
            > 0
        )

    @property
    def pause_s(self) -> float:
        """Between two readings of every node's files, so that a larger job does not read faster."""
        return self._node_count / _READS_PER_S if self.may_have_peers else 0.0

    @property
    def _node_count(self) -> float:
        return self._identity.node_count or self.node_ranks.world_size / max(len(self.node_ranks.members), 1)

    @property
    def _hearts(self) -> list[HeartbeatWriter]:
        return [
            heartbeat_writer
            for heartbeat_writer in (self._heartbeat_writer, self._store and self._store.heartbeat_writer)
            if heartbeat_writer
        ]

    @property
    def has_lost_the_store(self) -> bool:
        return self._store is not None and self._store.client.failure is not None

    @property
    def grace_s(self) -> float:
        return GRACE_S + round(4 * self.pause_s)

    def with_node(self, evidence: Evidence) -> Evidence:
        return replace(evidence, node=self._node, node_count=self._identity.node_count if self.spans_nodes else None)

    def note_progress(self) -> None:
        self._followed = None
        for heartbeat_writer in self._hearts:
            heartbeat_writer.note_progress()

    def end_stall(self) -> None:
        self._tracker, self._troubled_at = None, 0.0
        self._set(capture=0)
        if self._store:
            self._store.heartbeat_writer.retire()
            self._store = None

    def declare(self, **stance: bool) -> None:
        """Sets `alarmed`, `ready`, `stopping`, `ended` or `notified`, which `Beat` describes."""
        self._set(**stance)

    def _set(self, **changes: Any) -> None:
        for heartbeat_writer in self._hearts:
            heartbeat_writer.set(**changes)

    def heard_progress(self) -> bool:
        """Of another node, since the last call."""
        heard, self._heard_progress = self._heard_progress, False
        return heard

    def followed_peer_advances(self) -> bool:
        """While another node works and we wait for it, as through an evaluation, only its beat is read."""
        if self._followed and not self._followed[0].advances_again(self._followed[1]):
            self._followed = None
        return self._followed is not None

    def listen(self) -> None:
        if self._heartbeat_writer is None or self._folder is None or self.node_ranks.whole:
            self._tracker = None
            return
        self._tracker = tracker = self._tracker or PeerTracker(self._heartbeat_writer, self._folder)
        tracker.poll()
        self._called_at = time.monotonic()
        self._has_met = any(peer.overlaps for peer in tracker.peers) or (self._has_met and bool(tracker.trouble))
        self._troubled_at = (self._troubled_at or self._called_at) if tracker.trouble else 0.0
        if tracker.mover:
            self._followed, self._heard_progress = (tracker, tracker.mover), True
        if self._store and self._store.listen():
            self._heard_progress = True

    def join_store(self, sample: Evidence) -> None:
        """After `listen`, in a stall that has lasted. It does nothing where the folder shows every rank."""
        store = self._store
        if store and not (store.client.failure and time.monotonic() - store.opened_at > _RETRY_S):
            return
        if (
            self._heartbeat_writer
            and self._tracker
            and self.spans_nodes
            and not self.sees_all_ranks
            and (address := store_of(sample))
        ):
            if store:
                store.heartbeat_writer.retire()
            self._store = StoreSession(address, self._node, self._heartbeat_writer.beat, self._node_count)
            self._store.listen()

    @property
    def _listening_pause_s(self) -> float:
        return max(self.pause_s / 10 if self._store and self._store.follows else self.pause_s, 0.5)

    def listen_if_due(self) -> None:
        if time.monotonic() - self._called_at >= self._listening_pause_s:
            self.listen()

    def publish(self, evidence: Evidence) -> None:
        if self._heartbeat_writer is None or self._folder is None or self.node_ranks.whole:
            return
        self._captures += 1
        path = self._folder.path / f"{self._node}{CAPTURE_SUFFIX}"
        header = b"%d %d\n" % (self._heartbeat_writer.beat.advances, self._captures)
        data = header + pack(replace(evidence, paces=()))
        with contextlib.suppress(OSError):
            self._folder.within_deadline(lambda: write_atomically(path, data))
            self._heartbeat_writer.set(capture=self._captures)
        if self._store:
            self._store.publish(evidence, header, self._captures)

    def announce(self, evidence: Evidence, diagnosis: Diagnosis) -> None:
        """For the nodes that read no captures."""
        if self._store and 0 in self.node_ranks.members:
            self._store.announce(evidence, diagnosis, self._captures)

    def exchange_paces(self, own: Sequence[Pace]) -> tuple[Pace, ...] | None:
        """Not for the main thread: it may block."""
        if not self.spans_nodes or self._heartbeat_writer is None or self._heartbeat_writer.first_written is None:
            return ()
        with contextlib.suppress(OSError):
            return paces.exchange_paces(
                self._heartbeat_writer.path.with_suffix(paces.SUFFIX), own, self._heartbeat_writer.first_written
            )
        return ()

    def view(self, patience_s: float = 0.0) -> ClusterView:
        """A node whose steps are long takes up to `patience_s` over its first capture."""
        if not self.spans_nodes or self._tracker is None:
            return ClusterView(spans_nodes=self.spans_nodes, settled=not (self.spans_nodes and self._heartbeat_writer))
        now, peers, trouble = time.monotonic(), self.peers, self._tracker.trouble
        troubles, store = [], self._store
        if trouble and self._folder and not (store and self.sees_all_ranks):
            troubles.append(Gap("the other nodes", f"the shared folder {self._folder.path} fails: {trouble}"))
        if store and store.client.failure:
            troubles.append(Gap("the other nodes", f"the job's store fails: {store.client.failure}"))
        open_for_s = now - store.opened_at if store and not store.client.failure else float("inf")
        if store and store.follows:
            view = view_of((), troubles, store.answer is not None or open_for_s > self.grace_s)
            return view._replace(answer=store.answer, leader_is_ready=any(peer.beat.ready for peer in store.peers))
        awaited = [p for p in peers if p.lives and not p.evidence and now - p.moved_at < max(self.grace_s, patience_s)]
        hiccup = self._has_met and bool(trouble) and now - self._troubled_at < self.grace_s
        gathering = not self.sees_all_ranks and open_for_s < _GATHERING_S + self.pause_s
        return view_of(peers, troubles, not (awaited or hiccup or gathering))._replace(by_store=store is not None)

    def all_are(self, stance: Callable[[Beat], bool]) -> bool:
        """Of the nodes that still beat."""
        return all(stance(peer.beat) or peer.beat.ended for peer in self.peers if peer.lives)

    @property
    def stopped_elsewhere(self) -> bool:
        return any(peer.beat.stopping and peer.overlaps for peer in self.peers)

    def should_notify(self, waited_s: float) -> bool | None:
        """To notify: the node with the lowest rank does. None while it is too early to tell."""
        if any(peer.beat.notified and peer.overlaps for peer in self.peers):
            return False
        place = (self.node_ranks.members[:1] or (self.node_ranks.world_size,), self._node)
        gone = self._store.last_heard if self._store and self.has_lost_the_store else []
        able = (peer for peer in (*self.peers, *gone) if peer.lives and peer.beat.notifies)
        before = [
            p.beat for p in able if (p.beat.node_ranks.members[:1] or (self.node_ranks.world_size,), p.name) < place
        ]
        if any(p.beat.notified or ((p.beat.alarmed or p.beat.stopping) and p.beat in before) for p in gone):
            return False
        return None if any(beat.alarmed or waited_s < self.grace_s for beat in before) else True

    def wait_for_peers_to_stop(self) -> None:
        """After we have declared that we stop. The store may go with our ranks, and that word with it."""

        def have_followed() -> bool:
            self.listen_if_due()
            return self.all_are(lambda beat: beat.stopping)

        if self._store:
            wait_until(have_followed, _LEAVING_S + self.pause_s / 5)

    def leave(self, worth_keeping: bool) -> None:
        """A job that was ours alone leaves nothing in the shared folder."""
        if self._heartbeat_writer is None or self._folder is None:
            return
        for heartbeat_writer in self._hearts:
            heartbeat_writer.stop(_LEAVING_S)
        if not self.spans_nodes and (self.node_ranks.whole or not worth_keeping):
            with contextlib.suppress(OSError):
                self._folder.within_deadline(self._tidy)

    def _tidy(self) -> None:
        assert self._folder
        for suffix in (heartbeats.SUFFIX, CAPTURE_SUFFIX, paces.SUFFIX):
            (self._folder.path / f"{self._node}{suffix}").unlink(missing_ok=True)
        self._folder.path.rmdir()
