"""`whyhang doctor`."""

import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from whyhang.cli.options import EXIT_CODES, Duration, debug_option, json_option, option
from whyhang.cli.overwriting import check_outputs
from whyhang.model import Check, InputError
from whyhang.model.storage import write_atomically
from whyhang.report.text import printable


@click.command()
@option("--python", metavar="PATH", help="The interpreter that the job will use.  [default: python on PATH]")
@option(
    "--timeout",
    "timeout_s",
    type=Duration(),
    help="A trial that takes longer has hung.  [default: 60s with GPUs, 20s without]",
)
@option("--local", is_flag=True, help="Check this machine alone, even under torchrun or srun.")
@json_option
@debug_option
def doctor(python: str | None, timeout_s: float | None, local: bool, json_file: Path | None) -> int:
    """Check a machine before training, with a live collective.

    If the collective hangs or fails, tries known workarounds and prints the one that cures it. Changes nothing.
    To test the network too, start it on every node with srun, or with torchrun --no-python.

    \b
    Example:
      whyhang doctor --json doctor.json
    """
    from rich.console import Console

    from whyhang.doctor.examination import examine
    from whyhang.report.doctor import checks_as_json, doctor_verdict, print_checks

    def report(checks: Sequence[Check]) -> int:
        print_checks(checks, Console())
        if json_file:
            try:
                write_atomically(json_file, checks_as_json(checks))
            except OSError as error:
                raise InputError(f"Cannot write {json_file}: {error.strerror}.") from None
        return EXIT_CODES[doctor_verdict(checks)]

    def tell(text: str) -> None:
        click.echo(printable(text), err=True)

    interpreter = shutil.which(python or "python") or python
    inputs = [Path(interpreter)] if interpreter else []
    check_outputs({"--json": json_file}, inputs)
    # Leaving by an exception ends the trials' processes and removes their files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    return examine(python=python, timeout_s=timeout_s, local=local, tell=tell, report=report)
