"""`--progress-file`: a file whose changes are progress. It may be on a mount that does not answer."""

import time
from collections.abc import Hashable
from pathlib import Path

from whyhang.collect.deadline import Task
from whyhang.model.debugging import suppressed

_DEADLINE_S = 0.1
"""How long one call waits for the file. A slower answer is picked up by a later call."""
_OWN_OUTPUT_S = 1.5
"""How long after our own output a change of the file is taken to be that output."""
_MISSING = ()
"""The state of a file that is not there."""


class ProgressFile:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._ignored_until = 0.0
        self._task: Task[Hashable] | None = None
        self._state: Hashable = None
        """The file's inode, size and time, or None until they are first read."""
        self.changed()

    def changed(self) -> bool:
        """Whether the file has changed since the last call. A file that appears or goes has changed."""
        if self._path is None:
            return False
        before = self._state
        if self._task is None:
            self._task = Task(self._read_state)
        with suppressed(TimeoutError):
            self._state = self._task.result(_DEADLINE_S)
            self._task = None
        return before is not None and before != self._state and time.monotonic() > self._ignored_until

    def discount(self) -> None:
        """Ignore changes for a moment. We have just written to stderr, and that may end up in this file."""
        self._ignored_until = time.monotonic() + _OWN_OUTPUT_S

    def _read_state(self) -> Hashable:
        assert self._path
        with suppressed(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return _MISSING
