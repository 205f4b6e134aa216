"""The entry point, and the one place where errors become exit codes."""

import contextlib
import errno
import importlib
import os
import sys

import click

from whyhang.model import InputError
from whyhang.model.text import as_bytes
from whyhang.report.text import describe_own_error, printable

COMMANDS = ("run", "attach", "explain", "doctor")
BAD_USAGE = 2
OWN_ERROR = 3
RUN_FAILED = 125
"""`run` passes its job's status on, so its own failures need a code that jobs do not use."""


class _LazyGroup(click.Group):
    """Imports only the command that is asked for: `run` stays in memory for as long as its job."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"whyhang.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_LazyGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="whyhang")
@click.pass_context
def whyhang(ctx: click.Context) -> int:
    """Say whether a PyTorch job is hung or slow, who holds it up, at which line, why, and what to try.

    \b
    Example:
      whyhang run -- torchrun --nproc-per-node 8 train.py
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
    return 0


def main() -> None:
    runs = sys.argv[1:2] == ["run"]
    try:
        status = whyhang.main(prog_name="whyhang", standalone_mode=False)
    except click.ClickException as error:
        status = _fail(error.format_message(), RUN_FAILED if runs else BAD_USAGE)
    except InputError as error:
        status = _fail(str(error), RUN_FAILED if runs else BAD_USAGE)
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code != 1:
            raise
        # On a broken pipe, click and rich exit with 1, which would mean "hung".
        cause = OSError(errno.EPIPE, "Broken pipe") if isinstance(error, SystemExit) else error
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or flushing it at exit fails again.
        status = _fail(describe_own_error(cause), RUN_FAILED if runs else OWN_ERROR)
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(OSError):
        os.write(2, as_bytes(f"whyhang: {printable(message)}\n"))
    return status
