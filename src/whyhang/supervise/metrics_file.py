"""`run --metrics`: keeping a file up to date. A disk that fails or hangs costs the file and nothing else."""

import time
from collections.abc import Callable
from pathlib import Path

from whyhang.collect.deadline import Task
from whyhang.model.storage import write_atomically
from whyhang.report.metrics import Gauges, render_metrics

_PERIOD_S = 5.0
"""How often the file is written while the verdict stays the same."""
_DEADLINE_S = 3.0
"""How long an urgent update waits for the disk. Others do not wait."""
_WORLD_READABLE = 0o644
"""The file's mode. node_exporter runs as another user."""


class MetricsFile:
    def __init__(self, path: Path, *, run: str, supervisor: str, complain: Callable[[str], None]) -> None:
        self._path = path
        self._run = run
        self._supervisor = supervisor
        self._complain = complain
        self._writing: Task[None] | None = None
        self._written_at = -_PERIOD_S

    def update(self, gauges: Gauges, urgent: bool = False) -> None:
        """Write the file if that is due or urgent, unless the last write has yet to end."""
        if not urgent and time.monotonic() - self._written_at < _PERIOD_S:
            return
        deadline_s = _DEADLINE_S if urgent else 0.0
        self._wait_for_the_write(deadline_s)
        if self._writing is None:
            data = render_metrics(gauges, self._run, self._supervisor)
            self._written_at = time.monotonic()
            self._writing = Task(lambda: write_atomically(self._path, data, _WORLD_READABLE))
            self._wait_for_the_write(deadline_s)

    def _wait_for_the_write(self, deadline_s: float) -> None:
        if self._writing is None:
            return
        try:
            self._writing.result(deadline_s)
        except TimeoutError:
            pass  # It may yet end. The next update looks again.
        except OSError as error:
            self._complain(f"Cannot write {self._path}: {error.strerror}.")
        if self._writing.done:
            self._writing = None
