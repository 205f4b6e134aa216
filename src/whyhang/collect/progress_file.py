"""`--progress-file`: a file whose changes are progress. It may be on a mount that does not answer."""

import contextlib
import time
from collections.abc import Hashable
from pathlib import Path

from whyhang.collect.deadline import Task

_DEADLINE_S = 0.1
_OUR_OWN_S = 1.5


class ProgressFile:
    def __init__(self, path: Path | None) -> None:
        self._path, self._ours_until = path, 0.0
        self._reading: Task[Hashable] | None = None
        self._state: Hashable = None
        self.changed()

    def changed(self) -> bool:
        """Since the last call. A file that appears or goes has changed."""
        if self._path is None:
            return False
        self._reading, before = self._reading or Task(self._read), self._state
        with contextlib.suppress(TimeoutError):
            self._state, self._reading = self._reading.result(_DEADLINE_S), None
        return before not in (None, self._state) and time.monotonic() > self._ours_until

    def discount(self) -> None:
        """We have just written to stderr, and that may end up in this file."""
        self._ours_until = time.monotonic() + _OUR_OWN_S

    def _read(self) -> Hashable:
        assert self._path
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns
