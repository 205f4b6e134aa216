"""Whether batches that a side thread draws are the job's progress, as a prefetcher's are and a preview's are not."""

from collections.abc import Collection, Mapping

from whyhang.analysis.live.states.routine import is_routine
from whyhang.knowledge.stacks import operation_in
from whyhang.model import Evidence, Job, Process


def feed_the_job(evidence: Evidence, fetchers: Mapping[int, Collection[int]]) -> bool:
    """`fetchers` has, by pid, the `ident` of each side thread that has drawn a batch since the last sample."""
    if not fetchers:
        return False
    job = Job(evidence)
    return any(_feeds(job, p, ident) for p in job.processes for ident in fetchers.get(p.pid or 0, ()))


def _feeds(job: Job, process: Process, ident: int) -> bool:
    """The thread that trains waits for the fetcher, or gets on beside one that is no monitor."""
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
