"""`whyhang attach`: sampling a job from outside until there is an answer. It sends no signal, and pauses nothing."""

import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from whyhang.collect.discovery import RunningJob
from whyhang.collect.progress import Progress
from whyhang.model import Diagnosis, Evidence, InputError, Stall
from whyhang.supervise.inquiry import Inquiry, with_command

_PERIOD_S = 0.7
_HEALTHY_AFTER_S = 2.0


def examine(job: RunningJob, patience_s: float, on_sample: Callable[[float], None]) -> tuple[Evidence, Diagnosis]:
    """Until a proof, a sign of training, or the end of our patience. `on_sample` is told the time spent."""
    for evidence, diagnosis, settled in follow(job, patience_s):
        on_sample(evidence.stall.watched_for_s if evidence.stall else 0)
        if settled:
            return evidence, diagnosis
    raise InputError(f"The job of process {job.pid} ended while we looked at it; `whyhang explain` reads its log.")


def follow(job: RunningJob, patience_s: float) -> Iterator[tuple[Evidence, Diagnosis, bool]]:
    """Sample after sample, each with whether its verdict is one to give, for as long as the job lives."""
    probes = job.probes()
    progress = Progress(probes) if probes else None
    inquiry = Inquiry(probes, "attach")
    if progress:
        progress.advanced()
    while (tree := job.processes()) and any(not entry.ended for entry in tree):
        began = time.monotonic()
        sample = with_command(inquiry.sample(tree), job.command, job.directory)
        watched = inquiry.watched_for_s
        trains = progress is not None and progress.advanced(doubt=True)
        stall = None if trains else Stall(watched, inquiry.samples, patience_s, None, watched)
        evidence, diagnosis = inquiry.judge(replace(sample, stall=stall))[:2]
        settled = trains or watched >= (_HEALTHY_AFTER_S if diagnosis.verdict == "healthy" else patience_s)
        yield evidence, diagnosis, (settled or diagnosis.verdict == "hung") and not inquiry.awaits_confirmation
        if diagnosis.verdict == "healthy" and settled:
            inquiry = Inquiry(probes, "attach")
        left = patience_s - watched if watched < patience_s else _PERIOD_S
        time.sleep(max(min(_PERIOD_S, left + 0.05) - (time.monotonic() - began), 0.25))
