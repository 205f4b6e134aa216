"""Progress in a job without counters, from the last two samples of its processes."""

from collections.abc import Sequence

from whyhang.knowledge.stacks import in_training, operation_in, own_frame
from whyhang.knowledge.torch_frames import is_torch_frame
from whyhang.model import Pace, Process, SampleWindow, Thread
from whyhang.model.states import RENDEZVOUS

_RECENT_WINDOWS = 2
"""How many of a rank's latest sample windows count as lately."""
_MIN_MEETING_SHARE = 0.2
"""A rank that spends this share of a window in collectives and backward passes is taken to train with others."""
_MIN_ITERATIONS = 4
"""A rank that has left those and come back this often, in its recent windows, is going round a training loop."""


def seems_to_advance(processes: Sequence[Process]) -> bool:
    """Whether a main thread has come further, or all that train are computing and one is in torch.

    It errs towards yes: a missed busy loop costs less than a healthy job that `--max-quiet` stops.
    """
    mains = [(process, process.main_thread) for process in processes if process.main_thread]
    if any(_has_come_further(thread) for _, thread in mains):
        return True
    trainers = [(process, thread) for process, thread in mains if process.rank is not None]
    if not trainers:
        in_user_code = [(process, thread) for process, thread in mains if own_frame(thread.stack)]
        trainers = in_user_code[:1]
    all_compute = all(thread.computes and not process.uses_gpu for process, thread in trainers)  # NCCL spins.
    return all_compute and any(is_torch_frame(frame) for _, thread in trainers for frame in thread.stack)


def _has_come_further(thread: Thread) -> bool:
    activity = thread.activity
    if activity is None or not activity.window_s:
        return False
    trains = in_training(thread.stack) and operation_in(thread.stack) not in RENDEZVOUS
    return activity.advanced_ago_s == 0 or (trains and activity.still_for_s == 0)


def all_iterate(paces: Sequence[Pace]) -> bool:
    """Whether every rank that spends time in collectives or backward passes has lately left and come back often."""
    recent = [pace.windows[-_RECENT_WINDOWS:] for pace in paces]
    meeting = [windows for windows in recent if any(map(_meets_its_peers, windows))]
    if not meeting and any(windows and windows[-1].inside.get("backward") for windows in recent):
        meeting = recent  # Ranks of an even job hardly wait. The backward pass tells their loop from one that polls.
    return bool(meeting) and all(_goes_round(windows) for windows in meeting)


def _meets_its_peers(window: SampleWindow) -> bool:
    return window.inside.get("collective", 0) + window.inside.get("backward", 0) >= _MIN_MEETING_SHARE


def _goes_round(windows: Sequence[SampleWindow]) -> bool:
    return sum(window.iterations for window in windows) >= _MIN_ITERATIONS and windows[-1].iterations > 0
