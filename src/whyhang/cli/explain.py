"""`whyhang explain`."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from whyhang.cli.options import debug_option, dir_option, option, report_options
from whyhang.cli.overwriting import STDIN, check_outputs
from whyhang.supervise.outputs import ReportFiles, display_path

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)


@click.command()
@click.argument("paths", nargs=-1, type=_PATH, metavar="[PATH]...")
@option("--baseline", type=_PATH, metavar="GOOD", help="Say what differs from this run, which did not hang.")
@dir_option
@report_options
@debug_option
def explain(paths: tuple[Path, ...], baseline: Path | None, folder: Path, files: ReportFiles) -> int:
    """Diagnose saved evidence, logs or Flight Recorder dumps.

    A PATH is a file, a folder, or - for standard input. With none, the latest run is diagnosed again.

    \b
    Example:
      whyhang explain slurm-123.out --markdown issue.md
    """
    from msgspec.structs import replace

    from whyhang.cli.showing import progress_bar, show_report
    from whyhang.cluster.loading import load_evidence
    from whyhang.diagnosing import diagnose
    from whyhang.supervise.runs import latest_run
    from whyhang.wording.differences import between_runs

    latest = None
    if not paths:
        latest = latest_run(folder)
        paths = (latest,)
    inputs = [STDIN if str(path) == "-" else path for path in (*paths, baseline) if path]
    check_outputs(files.by_option, inputs, perhaps_read=_files_below(inputs))

    good = None
    with progress_bar() as update:
        evidence = load_evidence(paths, lambda kind, total, done: update(f"Reading {kind}", total, done), folder)
        if baseline:
            good = load_evidence([baseline], lambda _, total, done: update("Reading the baseline", total, done))

    diagnosis = diagnose(evidence)
    if good:
        diagnosis = replace(diagnosis, notes=(*between_runs(evidence, good), *diagnosis.notes))
    closing = f"Evidence: {display_path(latest)}" if latest else ""
    return show_report(evidence, diagnosis, files, closing=closing, folder=latest)


def _files_below(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                yield Path(parent, name)
