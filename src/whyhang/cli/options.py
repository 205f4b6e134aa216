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
from whyhang.supervise.debug_log import enable_debug_log
from whyhang.supervise.outputs import ReportFiles

Command = TypeVar("Command", bound=Callable[..., Any])

EXIT_CODES: dict[Verdict, int] = {"healthy": 0, "slow": 0, "hung": 1, "failed": 1, "unknown": 3}
_DURATION = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) ?(?P<unit>[smh]?)")
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    """Declare an option that is also read from its environment variable."""
    variable = "WHYHANG_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **settings)


class Duration(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A time such as `90`, `90s`, `10m` or `2h`, converted to seconds."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = _DURATION.fullmatch(str(value).strip().lower())
        seconds = 0.0
        if match:
            seconds = float(match["number"]) * _SECONDS_BY_UNIT[match["unit"]]
        if not 0 < seconds < math.inf:
            self.fail(f"{value!r} is not a time above zero; write seconds, or 90s, 10m, 2h.", param, ctx)
        return seconds


class OutputFile(click.Path):
    """A file to write. It is checked at the start, so that a typing error does not cost an all-night run's report."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.fsdecode(super().convert(value, param, ctx))).absolute()
        if not path.parent.is_dir():
            self.fail(f"the folder {path.parent} does not exist.", param, ctx)
        return path


def _state_folder() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home, "whyhang")


def _apply_debug(ctx: click.Context, param: click.Parameter, is_given: bool) -> None:
    if is_given:
        enable_debug_log()


debug_option = option(
    "--debug",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_apply_debug,
    help="Log whyhang's decisions, suppressed errors and tracebacks to stderr.",
)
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
    """Add `--json`, `--markdown` and `--html`, which the command gets as one argument, `files`."""

    @json_option
    @option("--markdown", "markdown_file", type=OutputFile(), help="Write a bug report to paste.")
    @option("--html", "html_file", type=OutputFile(), help="Write one self-contained page.")
    @functools.wraps(command)
    def with_files(json_file: Path | None, markdown_file: Path | None, html_file: Path | None, **others: Any) -> int:
        return command(files=ReportFiles(json_file, markdown_file, html_file), **others)

    return with_files
