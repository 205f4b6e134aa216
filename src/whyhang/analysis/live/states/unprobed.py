"""Progress in a job without counters, from the last two samples of its processes."""

from collections.abc import Sequence

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import in_training, operation_in, own_frame
from whyhang.model import Pace, Process, SampleWindow, Thread
from whyhang.model.states import RENDEZVOUS

_OFTEN, _ITERATIONS = 0.2, 4


def seems_to_advance(processes: Sequence[Process]) -> bool:
    """It errs towards yes: a missed busy loop costs less than a healthy job that `--max-quiet` stops."""
    mains = [(process, thread) for process in processes if (thread := process.main_thread)]
    if any(_has_come_further(thread) for _, thread in mains):
        return True
    ranks = [pair for pair in mains if pair[0].rank is not None]
    trainers = ranks or [(process, thread) for process, thread in mains if own_frame(thread.stack)][:1]
    all_compute = all(thread.computes and not process.uses_gpu for process, thread in trainers)  # NCCL spins.
    return all_compute and any(package_of(frame.file) == "torch" for _, thread in trainers for frame in thread.stack)


def all_go_round(paces: Sequence[Pace]) -> bool:
    """Every rank that spends time in collectives or backward passes has lately left them and come back, many times."""
    recent = [pace.windows[-2:] for pace in paces]
    within = ([s.inside.get("collective", 0) + s.inside.get("backward", 0) for s in windows] for windows in recent)
    meeting = [windows for windows, shares in zip(recent, within, strict=True) if max(shares, default=0) >= _OFTEN]
    if not meeting and any(windows and windows[-1].inside.get("backward") for windows in recent):
        meeting = recent  # Ranks of an even job hardly wait. The backward pass tells their loop from one that polls.
    return bool(meeting) and all(map(_goes_round, meeting))


def _goes_round(windows: Sequence[SampleWindow]) -> bool:
    return sum(window.iterations for window in windows) >= _ITERATIONS and windows[-1].iterations > 0


def _has_come_further(thread: Thread) -> bool:
    activity = thread.activity
    if activity is None or not activity.window_s:
        return False
    trains = in_training(thread.stack) and operation_in(thread.stack) not in RENDEZVOUS
    return activity.advanced_ago_s == 0 or (trains and activity.still_for_s == 0)
