"""What `attach` and `explain` show: a progress bar, and then the report."""

import contextlib
import errno
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from whyhang.cli.options import EXIT_CODES
from whyhang.model import Diagnosis, Evidence, InputError
from whyhang.model.text import as_bytes
from whyhang.supervise.outputs import ReportFiles, report_text

_BAR_AFTER_S = 0.5
"""Work that takes less than this gets no progress bar."""


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float | None, float], None]]:
    """Yield a function that updates a progress bar. The bar appears only on a terminal, and only after a while."""
    began = time.monotonic()
    bar = None
    task = None

    def update(label: str, total: float | None, done: float) -> None:
        nonlocal bar, task
        if bar is None and time.monotonic() - began > _BAR_AFTER_S and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True)
            task = bar.add_task(label, total=total)
            bar.start()
        if bar is not None and task is not None:
            bar.update(task, description=label, total=total, completed=done)

    try:
        yield update
    finally:
        if bar is not None:
            bar.stop()


def show_report(
    evidence: Evidence, diagnosis: Diagnosis, files: ReportFiles, *, closing: str = "", folder: Path | None = None
) -> int:
    """Write the report to its files and to the terminal, and return the exit status."""
    failures = files.write(evidence, diagnosis, folder)
    fd = 2 if Path("/dev/stdout") in files else 1  # A report that is piped on must stay whole.
    text = report_text(evidence, diagnosis, closing=closing, fd=fd, all_notes=True)
    stream = sys.stderr if fd == 2 else sys.stdout
    if stream is None:
        raise OSError(errno.EBADF, "it is closed")
    click.echo(as_bytes(text, stream.encoding), stream)
    if failures:
        raise InputError(failures[0])
    return EXIT_CODES[diagnosis.verdict]
