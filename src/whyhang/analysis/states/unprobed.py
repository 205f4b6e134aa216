"""Progress in a job without counters, from the last two samples of its processes."""

from collections.abc import Sequence

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import in_training, operation_in, own_frame
from whyhang.model import Process, Thread
from whyhang.model.states import RENDEZVOUS


def seems_to_advance(processes: Sequence[Process]) -> bool:
    """It errs towards yes: a missed busy loop costs less than a healthy job that `--max-quiet` stops."""
    mains = [(process, thread) for process in processes if (thread := process.main_thread)]
    if any(_has_come_further(thread) for _, thread in mains):
        return True
    ranks = [pair for pair in mains if pair[0].rank is not None]
    trainers = ranks or [(process, thread) for process, thread in mains if own_frame(thread.stack)][:1]
    all_compute = all(thread.computes and not process.uses_gpu for process, thread in trainers)  # NCCL spins.
    return all_compute and any(package_of(frame.file) == "torch" for _, thread in trainers for frame in thread.stack)


def _has_come_further(thread: Thread) -> bool:
    activity = thread.activity
    if activity is None or not activity.window_s:
        return False
    trains = in_training(thread.stack) and operation_in(thread.stack) not in RENDEZVOUS
    return activity.advanced_ago_s == 0 or (trains and activity.still_for_s == 0)
