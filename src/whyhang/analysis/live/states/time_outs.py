"""Collectives with a short time-out. A job that sets one may mean to catch it, in a way that no source line shows."""

from whyhang.knowledge.stacks import own_frame
from whyhang.knowledge.syntax import waits_with_a_limit
from whyhang.model import Job, Stall, State

_USUAL_S = 600.0
"""NCCL's default time-out. Gloo's is three times that."""
_TO_RECOVER_S = 5.0
"""The time that a job gets, after a time-out, to raise it, catch it and show that it goes on."""


def short_time_out_s(job: Job, waiter: State) -> float | None:
    """Return the longest that a thread will wait in its collective, where that is less than usual."""
    pending = waiter.position.pending if waiter.position else None
    if pending and pending.timeout_s and pending.timeout_s < _USUAL_S:
        return pending.timeout_s
    if waits_with_a_limit(job.source(own_frame(waiter.stack)).text):
        return _USUAL_S  # The line gives a limit of its own, whose length is not recorded.
    return None


def has_yet_to_time_out(job: Job, waiter: State, stall: Stall) -> bool:
    """Whether a thread's short time-out is still to come, or came too recently for the job to have recovered."""
    time_out_s = short_time_out_s(job, waiter)
    if time_out_s is None:
        return False
    pending = waiter.position.pending if waiter.position else None
    waited_s = stall.quiet_for_s if pending is None or pending.age_s is None else pending.age_s
    return waited_s < time_out_s + _TO_RECOVER_S
