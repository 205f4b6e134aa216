"""The one small file that a supervisor keeps writing to the shared folder, however many nodes there are."""

import logging
import math
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from whyhang.cluster.membership import NodeRanks
from whyhang.model import Record
from whyhang.model.debugging import suppressed

logger = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".beat"
PERIOD_S = 3.0
"""How often a heartbeat is written when nothing in it changes."""
MAX_BYTES = 1 << 16
_BLOCK_BYTES = 512
"""The file is padded to a multiple of this and never shrinks, so each write covers all of the last."""


class Beat(Record, frozen=True):
    """One node's heartbeat."""

    format: int
    host: str
    node_ranks: NodeRanks = msgspec.field(name="seat", default=NodeRanks())
    """The node's ranks. Format 1 has another name for them."""
    count: int = 0
    advances: int = 0
    """A count that changes whenever the node's own ranks make progress."""
    quiet_for_s: float = 0.0
    capture: int = 0
    """The number of the capture that the node has published of its present stall; 0 if there is none."""
    alarmed: bool = False
    """The node has called the job hung or failed."""
    ready: bool = False
    """The node needs nothing more from the other nodes' ranks, which may be stopped."""
    stopping: bool = False
    ended: bool = False
    left: bool = False
    """This is the node's last heartbeat."""
    notifies: bool = False
    notified: bool = False
    answer: int = 0
    """The number of the answer that the node has given for the whole job, in the job's store."""


class StoredBeat(NamedTuple):
    beat: Beat | None
    """The heartbeat, or None for one that is half written or is of a later whyhang."""
    written: float = 0.0
    """The file system's time of the write."""


def read_beat(path: Path) -> StoredBeat:
    with open(path, "rb", opener=open_without_blocking) as stream:
        data = stream.read(MAX_BYTES) or b""
        written = os.fstat(stream.fileno()).st_mtime
    return StoredBeat(parse_beat(data), written)


def parse_beat(data: bytes) -> Beat | None:
    with suppressed(msgspec.MsgspecError, ValueError, RecursionError):
        beat = msgspec.json.decode(data, type=Beat)
        if beat.format == FORMAT and all(rank >= 0 for rank in beat.node_ranks.members):
            return beat
    return None


def open_without_blocking(path: str, flags: int) -> int:
    """Open a file that anyone may have put in the folder: follow no link, and do not wait for a pipe."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


class HeartbeatWriter:
    """Writes a node's heartbeat on a thread of its own.

    A folder that hangs must not hold up the supervisor, nor a long capture the heartbeat.
    """

    def __init__(self, path: Path, beat: Beat) -> None:
        self.path = path
        self.beat = beat
        self.first_written: float | None = None
        """The time of the first write, by the file system's clock, which is the only one that all nodes share."""
        self.written_at: float | None = None
        self.failure: str | None = "it does not answer"
        """Why the last write failed, or None if it succeeded."""
        self._advanced_at = time.monotonic()
        self._file_bytes = 0
        self._is_retired = False
        self._lock = threading.Lock()
        self._has_news = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def set(self, **changes: Any) -> None:
        """Change fields of the heartbeat, and tell the others at once."""
        with self._lock:
            before = self.beat
            self.beat = replace(before, **changes)
        if self.beat != before:
            self._has_news.set()

    def note_progress(self) -> None:
        """Count an advance. The others learn of it with the next regular heartbeat."""
        with self._lock:
            self._advanced_at = time.monotonic()
            self.beat = replace(self.beat, advances=self.beat.advances + 1)

    def stop(self, deadline_s: float) -> None:
        """Write a last heartbeat, which says that the node has left."""
        self.set(ended=True, left=True)
        self._thread.join(deadline_s)

    def retire(self) -> None:
        """Stop after one more heartbeat, though the node lives on."""
        self._is_retired = True
        self._has_news.set()

    def _run(self) -> None:
        count = 0
        while True:
            self._has_news.clear()
            is_last = self._is_retired
            count += 1
            beat = replace(self.beat, count=count, quiet_for_s=round(time.monotonic() - self._advanced_at, 1))
            try:
                self._write(msgspec.json.encode(beat))
                self.written_at = time.monotonic()
                self.failure = None
            except OSError as error:
                if error.strerror != self.failure:
                    logger.debug("Cannot write the heartbeat: %r", error)
                self.failure = error.strerror
            if beat.left or is_last:
                self._close()
                return
            self._has_news.wait(None if beat.node_ranks.whole else PERIOD_S)

    def _close(self) -> None:
        """Clean up after the last heartbeat. A file needs nothing."""

    def _write(self, data: bytes) -> None:
        """Write in place. NFS promises the next reader what was written before a close, and nothing about a rename."""
        if self.failure:
            self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
        blocks = math.ceil(len(data) / _BLOCK_BYTES)
        self._file_bytes = max(self._file_bytes, blocks * _BLOCK_BYTES)
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, data.ljust(self._file_bytes), 0)
        finally:
            os.close(descriptor)
        if self.first_written is None:
            self.first_written = self.path.stat().st_mtime
