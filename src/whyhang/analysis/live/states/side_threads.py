"""Whether batches that a side thread draws are the job's progress, as a prefetcher's are and a preview's are not."""

from collections.abc import Collection, Mapping

from whyhang.analysis.live.states.routine import is_routine
from whyhang.knowledge.stacks import operation_in
from whyhang.model import Evidence, Job, Process


def feed_the_job(evidence: Evidence, fetchers: Mapping[int, Collection[int]]) -> bool:
    """Whether any side thread that has drawn a batch since the last sample did so for the training.

    `fetchers` has the `ident` of each such thread, by pid.
    """
    if not fetchers:
        return False
    job = Job(evidence)
    for process in job.processes:
        if any(_feeds(job, process, ident) for ident in fetchers.get(process.pid or 0, ())):
            return True
    return False


def _feeds(job: Job, process: Process, ident: int) -> bool:
    """Whether the thread that trains waits for the fetcher, or gets on beside one that is no monitor."""
    trainer = process.trainer
    if trainer is None or trainer.ident == ident:
        return True
    if ident == trainer.joins or ident in trainer.future_owners:
        return True
    if process.pending or operation_in(trainer.stack):
        return False
    fetcher = next((thread for thread in process.threads if thread.ident == ident), None)
    if fetcher is not None and is_routine(job, process, fetcher):
        return False
    activity = trainer.activity
    return activity is not None and (activity.wakeups > 0 or trainer.computes)
