"""`run --metrics`: keeping a file up to date. A disk that fails or hangs costs the file and nothing else."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from whyhang.collect.deadline import Task
from whyhang.model.storage import write_atomically
from whyhang.report.metrics import Gauges, render_metrics

_PERIOD_S = 5.0
_DEADLINE_S = 3.0
_READABLE = 0o644
"""node_exporter runs as another user."""


class MetricsFile:
    def __init__(self, path: Path, run: str, supervisor: str, complain: Callable[[str], None]) -> None:
        self._path, self._complain = path, complain
        self._run, self._supervisor = run, supervisor
        self._writing: Task[None] | None = None
        self._written_at = -_PERIOD_S

    def update(self, gauges: Gauges, urgent: bool = False) -> None:
        if not urgent and time.monotonic() - self._written_at < _PERIOD_S:
            return
        self._finish(_DEADLINE_S * urgent)
        if self._writing is None:
            data, self._written_at = render_metrics(gauges, self._run, self._supervisor), time.monotonic()
            self._writing = Task(lambda: write_atomically(self._path, data, _READABLE))
            self._finish(_DEADLINE_S * urgent)

    def _finish(self, deadline_s: float) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                if self._writing:
                    self._writing.result(deadline_s)
        except OSError as error:
            self._complain(f"Cannot write {self._path}: {error.strerror}.")
        if self._writing and self._writing.done:
            self._writing = None
