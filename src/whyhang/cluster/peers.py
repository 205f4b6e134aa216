"""What a stalled supervisor knows of the others. It goes by the changes that it sees, on its own clock."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from whyhang.cluster import heartbeats
from whyhang.cluster.heartbeats import Beat, HeartbeatWriter, read_beat, without_blocking
from whyhang.cluster.membership import of_one_job
from whyhang.cluster.packing import MAX_BYTES, unpack
from whyhang.collect.deadline import Task
from whyhang.model import Evidence, InputError

T = TypeVar("T")

CAPTURE_SUFFIX = ".capture"
SILENT_S = 4 * heartbeats.PERIOD_S
_DEADLINE_S = 5.0
_LAG_S = 1.0


@dataclasses.dataclass
class Peer:
    name: str
    beat: Beat
    overlaps: bool
    """It wrote after we began to, so it is not left over from an earlier launch with this run id."""
    changed_at: float
    read_at: float
    moved_at: float
    """When we first saw the progress that it has made so far."""
    beats: bool = False
    """We have seen its beat change."""
    capture: Evidence | None = None
    capture_number: int = 0

    @property
    def silent_for_s(self) -> float | None:
        since = self.read_at - self.changed_at
        return since if since >= SILENT_S and not self.beat.ended else None

    @property
    def lives(self) -> bool:
        return not self.beat.left and self.read_at - self.changed_at < SILENT_S

    @property
    def evidence(self) -> Evidence | None:
        """Of the stall that it is in now, or of its end."""
        current = self.beat.ended or (self.beats and self.lives)
        return self.capture if current and self.beat.capture else None


class Backend(Protocol):
    """Where the nodes leave their beats and captures. Each call may raise OSError."""

    max_unpacked: int

    def beat(self, name: str) -> tuple[Beat | None, float]: ...
    def beats(self, skipping: set[str]) -> dict[str, tuple[Beat | None, float]]: ...
    def captures(self, names: list[str]) -> list[bytes]: ...


class PeerTracker:
    """Of one stall."""

    def __init__(self, heartbeat_writer: HeartbeatWriter, place: Backend) -> None:
        self._heartbeat_writer, self._place = heartbeat_writer, place
        self._known: dict[str, Peer] = {}
        self.peers: list[Peer] = []
        """Those that have a part of our job."""
        self.mover: Peer | None = None
        """One that has made progress since we last read."""
        self.trouble: str | None = None

    def poll(self) -> None:
        done = {name for name, peer in self._known.items() if peer.beat.left}
        try:
            read = self._place.beats(skipping={*done, self._heartbeat_writer.path.stem})
            self.trouble, self.mover = self._heartbeat_writer.trouble, None
            moved = {name for name, (beat, written) in read.items() if self._hear(name, beat, written)}
            self._known = {name: peer for name, peer in self._known.items() if name in read or name in done}
            self.peers = self._ours()
            self.mover = next((peer for peer in self.peers if peer.name in moved), None)
            if self.mover is None:
                self._fetch_captures()
        except OSError as error:
            self.trouble, self.peers, self.mover = error.strerror, [], None
        if time.monotonic() - (self._heartbeat_writer.written_at or 0) > SILENT_S / 2:
            self._doubt_silence()

    def advances_again(self, peer: Peer) -> bool:
        """Reads its beat and nothing else."""
        with contextlib.suppress(OSError):
            return self._hear(peer.name, *self._place.beat(peer.name))
        return False

    def _doubt_silence(self) -> None:
        """While the folder fails us, it may be failing the others too."""
        for peer in self._known.values():
            peer.changed_at, peer.beats = time.monotonic(), False

    def _hear(self, name: str, beat: Beat | None, written: float) -> bool:
        """Returns whether it has made progress."""
        now, peer = time.monotonic(), self._known.get(name)
        if beat is None:
            return False
        if peer is None:
            overlaps = (
                self._heartbeat_writer.first_written is not None and written >= self._heartbeat_writer.first_written
            )
            self._known[name] = Peer(name, beat, overlaps, now, now, now)
            return False
        # Steps that it made before our last reading, and has only now written down, are not news.
        moved = beat.advances != peer.beat.advances and beat.quiet_for_s <= now - peer.changed_at + _LAG_S
        if beat.advances != peer.beat.advances:
            peer.moved_at, peer.capture, peer.capture_number = now, None, 0
        if beat != peer.beat:
            peer.beat, peer.changed_at, peer.beats, peer.overlaps = beat, now, True, True
        peer.read_at = now
        return moved and not beat.ended

    def _ours(self) -> list[Peer]:
        """One whose file looks old may just have a clock that is behind, so it has until it falls silent."""
        recent = [peer for peer in self._known.values() if peer.overlaps or peer.lives]
        recent.sort(key=lambda peer: (not peer.overlaps, not peer.lives, not peer.beats, peer.name))
        return [
            self._known[name]
            for name in of_one_job(self._heartbeat_writer.beat.node_ranks, {p.name: p.beat.node_ranks for p in recent})
        ]

    def _fetch_captures(self) -> None:
        wanted = [p for p in self.peers if p.overlaps and p.beat.capture not in (0, p.capture_number)]
        for peer, data in zip(wanted, self._place.captures([peer.name for peer in wanted]), strict=True):
            header, _, packed = data.partition(b"\n")
            # A cached name may still lead to the file of an earlier stall.
            if header.split()[:1] == [b"%d" % peer.beat.advances] and header.split()[-1].isdigit():
                with contextlib.suppress(InputError, ValueError):
                    peer.capture = unpack(packed, peer.name, self._place.max_unpacked)
                    peer.capture_number = int(header.split()[-1])


class FolderBackend:
    """The shared folder, which may hang. An access that takes too long raises TimeoutError, as do those behind it."""

    max_unpacked = MAX_BYTES

    def __init__(self, path: Path) -> None:
        self.path = path
        self._access: Task[object] | None = None

    def within_deadline(self, function: Callable[[], T], files: int = 1) -> T:
        if self._access and not self._access.done:
            raise TimeoutError(0, "it does not answer")
        task = Task(function)
        self._access = task  # type: ignore[assignment]
        return task.result(_DEADLINE_S + files / 20)

    def beat(self, name: str) -> tuple[Beat | None, float]:
        return self.within_deadline(lambda: read_beat(self.path / f"{name}{heartbeats.SUFFIX}"))

    def beats(self, skipping: set[str]) -> dict[str, tuple[Beat | None, float]]:
        listed = self.within_deadline(lambda: os.listdir(self.path))
        names = {name.removesuffix(heartbeats.SUFFIX) for name in listed if name.endswith(heartbeats.SUFFIX)} - skipping

        def read() -> dict[str, tuple[Beat | None, float]]:
            found = {}
            for name in names:
                with contextlib.suppress(OSError):
                    found[name] = read_beat(self.path / f"{name}{heartbeats.SUFFIX}")
            return found

        return self.within_deadline(read, len(names))

    def captures(self, names: list[str]) -> list[bytes]:
        def read(name: str) -> bytes:
            path = self.path / f"{name}{CAPTURE_SUFFIX}"
            with contextlib.suppress(OSError), open(path, "rb", opener=without_blocking) as stream:
                return stream.read(min(os.fstat(stream.fileno()).st_size, MAX_BYTES)) or b""
            return b""

        return self.within_deadline(lambda: [read(name) for name in names], len(names)) if names else []
