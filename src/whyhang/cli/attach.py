"""`whyhang attach`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from whyhang.cli.options import Duration, debug_option, dir_option, option, progress_file_option, report_options
from whyhang.cli.overwriting import check_outputs, files_named_in
from whyhang.model import Diagnosis, Evidence, InputError
from whyhang.report.text import printable
from whyhang.supervise.outputs import ReportFiles, evidence_note

if TYPE_CHECKING:
    from whyhang.collect.discovery import RunningJob
    from whyhang.supervise.attaching import AttachSettings

_MAX_COMMAND_CHARS = 90
"""How much of each command the list of jobs shows."""


@click.command()
@click.argument("pid", type=click.IntRange(min=1), required=False)
@option(
    "--patience",
    "patience_s",
    type=Duration(),
    default="10s",
    show_default=True,
    help="Watch for this long, unless there is a proof sooner.",
)
@option("--slurm", "slurm_job", metavar="JOBID", help="Look at every node of this Slurm job, through srun.")
@option("--ray", is_flag=True, help="Look at the Ray Train job on every node of the Ray cluster; needs whyhang[ray].")
@option("--watch", is_flag=True, help="Show a live table of the ranks, until Ctrl-C.")
@option("--native", is_flag=True, help="Read native frames too, which pauses a few processes for a second or two.")
@option(
    "--remote-exec",
    is_flag=True,
    help="On Python 3.14, run a script in the ranks of a stalled job to read their Flight Recorders.",
)
@progress_file_option
@dir_option
@report_options
@debug_option
def attach(
    pid: int | None,
    patience_s: float,
    slurm_job: str | None,
    ray: bool,
    watch: bool,
    native: bool,
    remote_exec: bool,
    progress_file: Path | None,
    folder: Path,
    files: ReportFiles,
) -> int:
    """Diagnose a job that is already running. It is never signalled, and paused only for --native.

    PID is any process of the job. With none, your training job on this machine is found.

    \b
    Example:
      whyhang attach --patience 30s
    """
    from whyhang.cli.showing import show_report
    from whyhang.collect.discovery import job_of
    from whyhang.supervise.attaching import AttachSettings
    from whyhang.supervise.runs import RunFolder, new_run_name

    if slurm_job is not None or ray:
        if native or progress_file:
            raise InputError("--native and --progress-file are for one node: run `whyhang attach` with them there.")
        if remote_exec:
            raise InputError("--remote-exec is for one node: run `whyhang attach` with it there.")
        if pid or watch or (ray and slurm_job):
            raise InputError("--slurm and --ray look at a whole cluster job once: give one, with no pid or --watch.")
        check_outputs(files.by_option, inputs=[])
        evidence, diagnosis = _examine_every_node(slurm_job, patience_s)
    else:
        job = job_of(pid) if pid else _only_job()
        check_outputs(files.by_option, inputs=[progress_file], perhaps_read=_files_of(job))
        settings = AttachSettings(patience_s, progress_file=progress_file, native=native, remote_exec=remote_exec)
        evidence, diagnosis = _watch(job, settings) if watch else _examine(job, settings)

    run = RunFolder(folder, new_run_name())
    failure = run.save(evidence, healthy=diagnosis.verdict == "healthy")
    closing = f"The job was left as it is. {evidence_note(run.path, failure)}"
    return show_report(evidence, diagnosis, files, closing=closing, folder=None if failure else run.path)


def _files_of(job: "RunningJob") -> Iterator[Path]:
    """Yield the files that the job's processes have open, or were given as arguments."""
    from whyhang.collect import procfs

    for process in job.processes():
        for fd in procfs.descriptors(process.pid):
            yield Path(f"/proc/{process.pid}/fd/{fd}")
        yield from files_named_in(procfs.command(process.pid), f"/proc/{process.pid}/cwd")


def _examine(job: "RunningJob", settings: "AttachSettings") -> tuple[Evidence, Diagnosis]:
    from whyhang.cli.showing import progress_bar
    from whyhang.supervise.attaching import examine

    with progress_bar() as update:
        label = f"Watching the job of process {job.pid}"
        return examine(job, settings, lambda spent_s: update(label, settings.patience_s, spent_s))


def _examine_every_node(slurm_job: str | None, patience_s: float) -> tuple[Evidence, Diagnosis]:
    from whyhang.cluster import schedulers
    from whyhang.supervise.attach_cluster import examine_nodes

    scheduler = schedulers.ray() if slurm_job is None else schedulers.slurm(slurm_job)
    if sys.stderr.isatty():
        click.echo(f"Looking at every node of {scheduler.label}.", err=True)
    return examine_nodes(scheduler, patience_s)


def _only_job() -> "RunningJob":
    """Return the user's one training job on this machine. If there are several, list them and raise InputError."""
    from whyhang.collect.discovery import training_jobs

    jobs = training_jobs()
    if not jobs:
        raise InputError(
            "None of your processes on this machine has loaded torch. Run this on the job's node, or give a pid."
        )
    if len(jobs) == 1:
        return jobs[0]
    for job in jobs:
        click.echo(printable(f"{job.pid:>8}  {len(job.processes()):>3} processes  {_short_command(job)}"))
    raise InputError(f"You have {len(jobs)} jobs here. Choose one, as in `whyhang attach {jobs[0].pid}`.")


def _short_command(job: "RunningJob") -> str:
    from whyhang.collect.scrubbing import scrub_command

    command = " ".join(word.rpartition("/bin/")[2] for word in scrub_command(job.command, ()))
    on_one_line = " ".join(command.split())
    return on_one_line[:_MAX_COMMAND_CHARS]


def _watch(job: "RunningJob", settings: "AttachSettings") -> tuple[Evidence, Diagnosis]:
    """Show a live table of the ranks until Ctrl-C. Off a terminal, it is printed again whenever it changes."""
    from rich.live import Live

    from whyhang.diagnosing import each_rank
    from whyhang.report.table import rank_table
    from whyhang.supervise.attach_recorders import RecorderWatch
    from whyhang.supervise.attaching import follow

    recorders = RecorderWatch(job, settings.remote_exec)
    latest = None
    settled_diagnosis = None
    printed = None
    with contextlib.suppress(KeyboardInterrupt), Live(auto_refresh=False, transient=True) as live:
        for latest in follow(job, settings):
            if latest.is_settled:
                settled_diagnosis = latest.diagnosis
            recorders.note(latest.evidence)
            rows = each_rank(latest.evidence)
            content = (rows, settled_diagnosis.verdict if settled_diagnosis else None)
            if live.console.is_terminal:
                live.update(rank_table(rows, settled_diagnosis), refresh=True)
            elif content != printed:
                printed = content
                live.console.print(rank_table(rows, settled_diagnosis))
        raise InputError(f"The job of process {job.pid} has ended.")
    if latest is None:
        raise KeyboardInterrupt
    return recorders.add_histories(latest.evidence, latest.diagnosis)
