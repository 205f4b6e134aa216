"""Reading the nodes' heartbeats and captures from the shared folder, which may hang."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from whyhang.cluster import heartbeats
from whyhang.cluster.heartbeats import StoredBeat, open_without_blocking, read_beat
from whyhang.cluster.packing import MAX_BYTES
from whyhang.collect.deadline import Task
from whyhang.model.debugging import suppressed

T = TypeVar("T")

CAPTURE_SUFFIX = ".capture"
_DEADLINE_S = 5.0
"""How long the folder has to answer."""
_DEADLINE_PER_FILE_S = 0.05
"""How much longer it has for each file that is read."""


class FolderBackend:
    """The shared folder. An access that takes too long raises TimeoutError, as do the later ones until it ends."""

    max_unpacked = MAX_BYTES

    def __init__(self, path: Path) -> None:
        self.path = path
        self._access: Task[Any] | None = None

    def within_deadline(self, function: Callable[[], T], files: int = 1) -> T:
        if self._access and not self._access.done:
            raise TimeoutError(0, "it does not answer")
        task = Task(function)
        self._access = task
        return task.result(_DEADLINE_S + files * _DEADLINE_PER_FILE_S)

    def beat(self, name: str) -> StoredBeat:
        return self.within_deadline(lambda: self._read_beat(name))

    def beats(self, skipping: set[str]) -> dict[str, StoredBeat]:
        listed = self.within_deadline(lambda: os.listdir(self.path))
        names = {name.removesuffix(heartbeats.SUFFIX) for name in listed if name.endswith(heartbeats.SUFFIX)}
        names -= skipping

        def read_all() -> dict[str, StoredBeat]:
            found = {}
            for name in names:
                with suppressed(OSError):
                    found[name] = self._read_beat(name)
            return found

        return self.within_deadline(read_all, len(names))

    def captures(self, names: list[str]) -> list[bytes]:
        if not names:
            return []
        return self.within_deadline(lambda: [self._read_capture(name) for name in names], len(names))

    def _read_beat(self, name: str) -> StoredBeat:
        return read_beat(self.path / f"{name}{heartbeats.SUFFIX}")

    def _read_capture(self, name: str) -> bytes:
        path = self.path / f"{name}{CAPTURE_SUFFIX}"
        with suppressed(OSError), open(path, "rb", opener=open_without_blocking) as stream:
            size = os.fstat(stream.fileno()).st_size
            return stream.read(min(size, MAX_BYTES)) or b""
        return b""
