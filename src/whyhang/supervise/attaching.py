"""`whyhang attach`: sampling a job from outside until there is an answer. It sends no signal."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect.discovery import RunningJob
from whyhang.collect.progress import Progress
from whyhang.collect.progress_file import ProgressFile
from whyhang.diagnosing import diagnose
from whyhang.model import Diagnosis, Evidence, InputError, Stall
from whyhang.supervise.attach_pacing import PaceSampler, living_ranks
from whyhang.supervise.attach_recorders import RecorderWatch
from whyhang.supervise.stall_monitor import StallMonitor, with_command

_PERIOD_S = 0.7
_HEALTHY_AFTER_S = 2.0


class AttachSettings(NamedTuple):
    patience_s: float
    progress_file: Path | None = None
    native: bool = False
    """The user lets us pause the job for its native frames."""
    remote_exec: bool = False
    """The user lets us run code in the job, to read its Flight Recorder."""


def examine(job: RunningJob, terms: AttachSettings, on_sample: Callable[[float], None]) -> tuple[Evidence, Diagnosis]:
    """Until a proof, a sign of training, or the end of our patience. `on_sample` is told the time spent."""
    began, sampler = time.monotonic(), None
    recorders = RecorderWatch(job, terms.remote_exec)
    with contextlib.ExitStack() as exits:
        for evidence, diagnosis, settled in follow(job, terms):
            on_sample(time.monotonic() - began)
            recorders.note(evidence)
            is_stale = sampler is None or sampler.pids != [process.pid for process in living_ranks(evidence)]
            if is_stale and diagnosis.verdict != "hung" and not (settled and sampler):
                exits.close()
                sampler = PaceSampler(evidence, job.probes(), terms.patience_s)
                exits.callback(sampler.finish)
            if settled and (sampler is None or diagnosis.verdict == "hung"):
                exits.close()
                return recorders.add_histories(evidence, diagnosis)
            if sampler and (settled or sampler.saw_it_advance):
                while not sampler.done and time.monotonic() - began < sampler.budget_s:
                    time.sleep(0.1)
                    on_sample(time.monotonic() - began)
                paced = replace(evidence, paces=sampler.finish())
                if (final := diagnose(paced)).verdict == "healthy" or settled:
                    return recorders.add_histories(paced, final)
    raise InputError(f"The job of process {job.pid} ended while we looked at it; `whyhang explain` reads its log.")


def follow(job: RunningJob, terms: AttachSettings) -> Iterator[tuple[Evidence, Diagnosis, bool]]:
    """Sample after sample, each with whether its verdict is one to give, for as long as the job lives."""
    probes, patience_s, file = job.probes(), terms.patience_s, ProgressFile(terms.progress_file)
    progress = Progress(probes) if probes else None
    monitor = StallMonitor(probes, "attach", terms.native)
    if progress:
        progress.advanced()
    while (tree := job.processes()) and any(not entry.ended for entry in tree):
        began = time.monotonic()
        sample = with_command(monitor.sample(tree), job.command, job.directory)
        watched = monitor.watched_for_s
        trains = (progress is not None and progress.advanced(doubt=True)) | file.changed()
        trains |= monitor.is_fed_by_a_side_thread(sample)
        stall = None if trains else Stall(watched, monitor.samples, patience_s, None, watched)
        assessment = monitor.judge(replace(sample, stall=stall))
        is_healthy = assessment.diagnosis.verdict == "healthy"
        settled = trains or watched >= (_HEALTHY_AFTER_S if is_healthy else patience_s)
        evidence, diagnosis = (monitor.with_native_frames(assessment) if settled and not is_healthy else assessment)[:2]
        yield evidence, diagnosis, (settled or diagnosis.verdict == "hung") and not monitor.awaits_confirmation
        if diagnosis.verdict == "healthy" and settled:
            monitor = StallMonitor(probes, "attach", terms.native)
        left = patience_s - watched if watched < patience_s else _PERIOD_S
        time.sleep(max(min(_PERIOD_S, left + 0.05) - (time.monotonic() - began), 0.25))
