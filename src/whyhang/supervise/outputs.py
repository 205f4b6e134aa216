"""Where a diagnosis goes: the terminal, and the files that the user asked for."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

import click

from whyhang.collect.deadline import within
from whyhang.model import Diagnosis, Evidence
from whyhang.model.storage import write_atomically
from whyhang.model.text import as_bytes
from whyhang.report.json_report import render_json
from whyhang.report.text import printable

_DEADLINE_S = 10.0
_MAX_WIDTH = 120


class ReportFiles(NamedTuple):
    json: Path | None = None
    markdown: Path | None = None
    html: Path | None = None

    @property
    def by_option(self) -> dict[str, Path | None]:
        return {"--json": self.json, "--markdown": self.markdown, "--html": self.html}

    def write(self, evidence: Evidence, diagnosis: Diagnosis, folder: Path | None = None) -> list[str]:
        """Returns a sentence for each file that could not be written."""
        contents = []
        if self.json:
            contents.append((self.json, render_json(diagnosis, str(folder) if folder else None)))
        if self.markdown:
            from whyhang.report.markdown import render_markdown

            contents.append((self.markdown, as_bytes(render_markdown(evidence, diagnosis))))
        if self.html:
            from whyhang.report.html import render_html

            contents.append((self.html, as_bytes(render_html(evidence, diagnosis))))
        return [failure for path, data in contents if (failure := _write(path, data))]


def _write(path: Path, data: bytes) -> str | None:
    try:
        within(_DEADLINE_S, lambda: write_atomically(path, data))
    except OSError as error:
        return f"Cannot write {path}: {error.strerror}."
    return None


def report_text(evidence: Evidence, diagnosis: Diagnosis, closing: str, fd: int, all_notes: bool = False) -> str:
    """Wrapped for a terminal; a log gets whole lines, which can be searched."""
    from whyhang.report.terminal import render_terminal

    columns = os.environ.get("COLUMNS", "")
    width = int(columns) if columns.isdecimal() else 0
    with contextlib.suppress(OSError):
        width = width or os.get_terminal_size(fd).columns
    text = render_terminal(
        diagnosis, closing, min(max(width, 40), _MAX_WIDTH) if width else None, evidence.source == "attach", all_notes
    )
    return text if os.isatty(fd) and not os.environ.get("NO_COLOR") else click.unstyle(text)


def tell(text: str) -> None:
    """On the stderr that we share with the job, which may be closed, or a pipe that nobody reads."""

    def write() -> None:
        data = as_bytes(f"{text}\n", sys.stderr.encoding if sys.stderr else "utf-8")
        while data:
            data = data[os.write(2, data) :]

    with contextlib.suppress(OSError):
        within(_DEADLINE_S, write)


def say(sentence: str) -> None:
    tell(f"whyhang: {printable(sentence)}")


def whereabouts(folder: Path, failure: str | None) -> str:
    return f"Cannot save evidence in {shown(folder)}: {failure}." if failure else f"Evidence: {shown(folder)}"


def shown(path: Path) -> str:
    home = os.path.expanduser("~")
    return f"~/{path.relative_to(home)}" if home != "/" and path.is_relative_to(home) else str(path)
