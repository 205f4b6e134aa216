"""What a stalled supervisor knows of the others. It goes by the changes that it sees, on its own clock."""

import dataclasses
import logging
import time
from typing import Protocol

from whyhang.cluster import heartbeats
from whyhang.cluster.heartbeats import Beat, HeartbeatWriter, StoredBeat
from whyhang.cluster.membership import of_one_job
from whyhang.cluster.packing import unpack
from whyhang.model import Evidence, InputError
from whyhang.model.debugging import suppressed

logger = logging.getLogger(__name__)

SILENT_S = 4 * heartbeats.PERIOD_S
"""How long a heartbeat stays the same before its node counts as silent."""
_LAG_S = 1.0
"""The slack in comparing a node's own time since its progress with our time since its last heartbeat."""


@dataclasses.dataclass
class Peer:
    """Another supervisor, as we have seen it during one stall."""

    name: str
    beat: Beat
    is_of_this_launch: bool
    """The node wrote after we began to, so its files are not left over from an earlier launch with this run id."""
    changed_at: float
    read_at: float
    moved_at: float
    """When we first saw the progress that it has made so far."""
    has_changed: bool = False
    """We have seen its heartbeat change."""
    capture: Evidence | None = None
    capture_number: int = 0

    @property
    def silent_for_s(self) -> float | None:
        """How long its heartbeat has stood still, or None if that is too short to count or its job has ended."""
        unchanged_s = self.read_at - self.changed_at
        return unchanged_s if unchanged_s >= SILENT_S and not self.beat.ended else None

    @property
    def is_alive(self) -> bool:
        return not self.beat.left and self.read_at - self.changed_at < SILENT_S

    @property
    def evidence(self) -> Evidence | None:
        """The node's capture of the stall that it is in now, or of its end."""
        is_current = self.beat.ended or (self.has_changed and self.is_alive)
        return self.capture if is_current and self.beat.capture else None


class Backend(Protocol):
    """Where the nodes leave their heartbeats and captures. Each call may raise OSError."""

    max_unpacked: int

    def beat(self, name: str) -> StoredBeat: ...
    def beats(self, skipping: set[str]) -> dict[str, StoredBeat]: ...
    def captures(self, names: list[str]) -> list[bytes]: ...


class PeerTracker:
    """Follows the other nodes through one stall, in one backend."""

    def __init__(self, own_writer: HeartbeatWriter, backend: Backend) -> None:
        self._own_writer = own_writer
        self._backend = backend
        self._known: dict[str, Peer] = {}
        self.peers: list[Peer] = []
        """The nodes that have a part of our job."""
        self.advancing_peer: Peer | None = None
        """A node that had made progress at the last poll."""
        self.failure: str | None = None
        """Why the backend cannot be read or written."""

    def poll(self) -> None:
        """Read the heartbeats, and the new captures if no node has advanced."""
        try:
            self._read_beats()
            if self.advancing_peer is None:
                self._read_captures()
        except OSError as error:
            logger.debug("Cannot read the other nodes: %r", error)
            self.failure = error.strerror
            self.peers = []
            self.advancing_peer = None
        since_own_write_s = time.monotonic() - (self._own_writer.written_at or 0)
        if since_own_write_s > SILENT_S / 2:
            self._forget_silence()

    def advances_again(self, peer: Peer) -> bool:
        """Whether this node has made more progress. Only its heartbeat is read."""
        with suppressed(OSError):
            return self._update_peer(peer.name, self._backend.beat(peer.name))
        return False

    def _read_beats(self) -> None:
        have_left = {name for name, peer in self._known.items() if peer.beat.left}
        beats = self._backend.beats(skipping={*have_left, self._own_writer.path.stem})
        self.failure = self._own_writer.failure
        advanced = set()
        for name, stored in beats.items():
            if self._update_peer(name, stored):
                advanced.add(name)
        self._known = {name: peer for name, peer in self._known.items() if name in beats or name in have_left}
        self.peers = self._peers_of_our_job()
        self.advancing_peer = next((peer for peer in self.peers if peer.name in advanced), None)

    def _forget_silence(self) -> None:
        """Count every node's silence from now. While the backend fails us, it may be failing the others too."""
        for peer in self._known.values():
            peer.changed_at = time.monotonic()
            peer.has_changed = False

    def _update_peer(self, name: str, stored: StoredBeat) -> bool:
        """Take in a node's heartbeat, and return whether it has made progress."""
        beat = stored.beat
        if beat is None:
            return False
        now = time.monotonic()
        peer = self._known.get(name)
        if peer is None:
            our_start = self._own_writer.first_written
            is_of_this_launch = our_start is not None and stored.written >= our_start
            self._known[name] = Peer(name, beat, is_of_this_launch, changed_at=now, read_at=now, moved_at=now)
            return False
        has_advanced = beat.advances != peer.beat.advances
        # Steps that it made before our last reading, and has only now written down, are not news.
        is_recent = beat.quiet_for_s <= now - peer.changed_at + _LAG_S
        if has_advanced:
            peer.moved_at = now
            peer.capture = None
            peer.capture_number = 0
        if beat != peer.beat:
            peer.beat = beat
            peer.changed_at = now
            peer.has_changed = True
            peer.is_of_this_launch = True
        peer.read_at = now
        return has_advanced and is_recent and not beat.ended

    def _peers_of_our_job(self) -> list[Peer]:
        # One whose file looks old may just have a clock that is behind, so it has until it falls silent.
        recent = [peer for peer in self._known.values() if peer.is_of_this_launch or peer.is_alive]
        # Where two claim a rank, the one that is more surely alive comes first, and has it.
        recent.sort(key=lambda peer: (not peer.is_of_this_launch, not peer.is_alive, not peer.has_changed, peer.name))
        ranks_by_name = {peer.name: peer.beat.node_ranks for peer in recent}
        return [self._known[name] for name in of_one_job(self._own_writer.beat.node_ranks, ranks_by_name)]

    def _read_captures(self) -> None:
        wanted = [peer for peer in self.peers if _has_a_new_capture(peer)]
        for peer, data in zip(wanted, self._backend.captures([peer.name for peer in wanted]), strict=True):
            # The first line has the node's count of advances, and the number of the capture.
            header, _, packed = data.partition(b"\n")
            numbers = header.split()
            if not numbers or numbers[0] != b"%d" % peer.beat.advances or not numbers[-1].isdigit():
                continue  # A cached name may still lead to the file of an earlier stall.
            with suppressed(InputError, ValueError):
                peer.capture = unpack(packed, peer.name, self._backend.max_unpacked)
                peer.capture_number = int(numbers[-1])


def _has_a_new_capture(peer: Peer) -> bool:
    return peer.is_of_this_launch and peer.beat.capture not in (0, peer.capture_number)
