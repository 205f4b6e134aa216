"""Options that several commands share. Every option also reads `WHYHANG_<OPTION>`."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from whyhang.model import Verdict
from whyhang.supervise.outputs import ReportFiles

Command = TypeVar("Command", bound=Callable[..., Any])

EXIT_CODES: dict[Verdict, int] = {"healthy": 0, "slow": 0, "hung": 1, "failed": 1, "unknown": 3}


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    variable = "WHYHANG_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **settings)


class Duration(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smh]?)", str(value).strip().lower())
        seconds = float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2]] if match else 0
        if not 0 < seconds < math.inf:
            self.fail(f"{value!r} is not a time above zero; write seconds, or 90s, 10m, 2h.", param, ctx)
        return seconds


class OutputFile(click.Path):
    """Checked at the start, so that a typing error does not cost the report of an all-night run."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.fsdecode(super().convert(value, param, ctx))).absolute()
        if not path.parent.is_dir():
            self.fail(f"the folder {path.parent} does not exist.", param, ctx)
        return path


def _state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "whyhang"


json_option = option("--json", "json_file", type=OutputFile(), help="Write the report to this file, as JSON.")
dir_option = option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path),
    default=_state_folder,
    help="Where evidence is kept.  [default: $XDG_STATE_HOME/whyhang]",
)
progress_file_option = option(
    "--progress-file",
    type=click.Path(path_type=Path, readable=False),
    help="A change to this file is progress. For jobs with no steps, batches or collectives.",
)


def report_options(command: Callable[..., int]) -> Callable[..., int]:
    """The command gets the three as `files`."""

    @json_option
    @option("--markdown", "markdown_file", type=OutputFile(), help="Write a bug report to paste.")
    @option("--html", "html_file", type=OutputFile(), help="Write one self-contained page.")
    @functools.wraps(command)
    def with_files(json_file: Path | None, markdown_file: Path | None, html_file: Path | None, **others: Any) -> int:
        return command(files=ReportFiles(json_file, markdown_file, html_file), **others)

    return with_files
