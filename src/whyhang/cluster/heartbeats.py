"""The one small file that a supervisor keeps writing to the shared folder, however many nodes there are."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from whyhang.cluster.membership import NodeRanks
from whyhang.model import Record

FORMAT = 1
SUFFIX = ".beat"
PERIOD_S = 3.0
MAX_BYTES = 1 << 16
_BLOCK = 512


class Beat(Record, frozen=True):
    format: int
    host: str
    node_ranks: NodeRanks = NodeRanks()
    count: int = 0
    advances: int = 0
    """Changes whenever the node's own ranks make progress."""
    quiet_for_s: float = 0.0
    capture: int = 0
    """The number of the capture that it has published of its present stall; 0 if there is none."""
    alarmed: bool = False
    """It has called the job hung or failed."""
    ready: bool = False
    """It needs nothing more from the other nodes' ranks, which may be stopped."""
    stopping: bool = False
    ended: bool = False
    left: bool = False
    """This is its last beat."""
    notifies: bool = False
    notified: bool = False
    answer: int = 0
    """The number of the answer that it has given for the whole job, in the job's store."""


def read_beat(path: Path) -> tuple[Beat | None, float]:
    """With the file system's time of it. None for one that is half written, or is of a later whyhang."""
    with open(path, "rb", opener=without_blocking) as stream:
        data, written = stream.read(MAX_BYTES) or b"", os.fstat(stream.fileno()).st_mtime
    return parse_beat(data), written


def parse_beat(data: bytes) -> Beat | None:
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        beat = msgspec.json.decode(data, type=Beat)
        if beat.format == FORMAT and all(rank >= 0 for rank in beat.node_ranks.members):
            return beat
    return None


def without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


class HeartbeatWriter:
    """A thread of its own: a folder that hangs must not hold up the supervisor, nor a long capture the beat."""

    def __init__(self, path: Path, beat: Beat) -> None:
        self.path, self.beat = path, beat
        self.first_written: float | None = None
        """By the file system's clock, which is the only one that all nodes share."""
        self.written_at: float | None = None
        self.trouble: str | None = "it does not answer"
        self._advanced_at = time.monotonic()
        self._size, self._retired = 0, False
        self._lock, self._urgent = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def set(self, **changes: Any) -> None:
        """The others are told at once."""
        with self._lock:
            was, self.beat = self.beat, replace(self.beat, **changes)
        if self.beat != was:
            self._urgent.set()

    def note_progress(self) -> None:
        with self._lock:
            self._advanced_at, self.beat = time.monotonic(), replace(self.beat, advances=self.beat.advances + 1)

    def stop(self, deadline_s: float) -> None:
        self.set(ended=True, left=True)
        self._thread.join(deadline_s)

    def retire(self) -> None:
        """After one more beat, though the node lives on."""
        self._retired = True
        self._urgent.set()

    def _run(self) -> None:
        count = 0
        while True:
            self._urgent.clear()
            is_last = self._retired
            count += 1
            beat = replace(self.beat, count=count, quiet_for_s=round(time.monotonic() - self._advanced_at, 1))
            try:
                self._write(msgspec.json.encode(beat))
                self.written_at, self.trouble = time.monotonic(), None
            except OSError as error:
                self.trouble = error.strerror
            if beat.left or is_last:
                return self._rest()
            self._urgent.wait(None if beat.node_ranks.whole else PERIOD_S)

    def _rest(self) -> None:
        """After the last beat."""

    def _write(self, data: bytes) -> None:
        """In place: NFS promises the next reader what was written before a close, and nothing about a rename."""
        if self.trouble:
            self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self._size = max(self._size, -(-len(data) // _BLOCK) * _BLOCK)
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, data.ljust(self._size), 0)
        finally:
            os.close(descriptor)
        if self.first_written is None:
            self.first_written = self.path.stat().st_mtime
