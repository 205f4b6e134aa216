"""What a thread of an inference engine waits for: from its frames, and from what the probe counted."""

from whyhang.knowledge import waits
from whyhang.knowledge.serving.recognition import (
    carrier_on,
    pauses_after_an_empty_step,
    runs_a_worker,
    schedules,
    type_of_engine_wait,
)
from whyhang.model import Job, Kind, Process, State, Thread, WaitType

_MIN_EMPTY_STEPS = 20
"""A healthy engine makes a few steps that compute nothing, as when a request has just ended."""
_TURNS_WITHIN_S = 3.0
"""A loop still turns if its last step is this recent. The probe's counts can be a second or two old."""
_MAX_EMPTY_MESSAGE_BYTES = 1024
"""Gloo's poller moves about 150 bytes each time that it wakes for a broadcast of one number (torch 2.13)."""


def type_of_wait_in_an_engine(job: Job, process: Process, thread: Thread) -> WaitType | None:
    """Return the row of a thread that waits for another part of its engine, or for a request."""
    if schedules(thread.stack) and turns_in_vain(job, process):
        scheduled = process.serving.scheduled if process.serving else None
        return waits.NO_REQUEST if scheduled and not scheduled.count else waits.EMPTY_STEPS
    if runs_a_worker(thread.stack):
        parent = job.find(process.host, process.parent)
        if parent and turns_in_vain(job, parent):
            return waits.NO_CALL  # It may be caught in a call, which has nothing in it.
    return type_of_engine_wait(thread.stack)


def turns_in_vain(job: Job, process: Process) -> bool:
    """Whether a process's scheduler makes step after step, and none computes anything."""
    serving = process.serving
    if serving and serving.empty_step_ago_s is not None:
        return serving.empty_steps >= _MIN_EMPTY_STEPS and serving.empty_step_ago_s < _TURNS_WITHIN_S
    thread = process.main_thread
    if thread is None or thread.syscall is None or thread.syscall.kind != "sleep":
        return False
    # One such pause is usual. It says more only where a count of the tokens has stood still.
    return pauses_after_an_empty_step(thread.stack) and has_counted_tokens(job)


def has_counted_tokens(job: Job) -> bool:
    """Whether any engine's steps or tokens are counted, so that a stall shows that they have not moved."""
    counts = (process.serving for process in job.processes if process.serving)
    return any(serving.tokens is not None or serving.steps is not None for serving in counts)


def passes_empty_messages(job: Job, state: State) -> bool:
    """Whether a thread runs only because a scheduler that turns in vain reports on each of its steps."""
    process = state.process
    passes_messages = state.kind is Kind.EVENT_LOOP or carrier_on(state.stack) or _passes_little_on_gloo(state)
    if process is None or not passes_messages:
        return False
    return any(turns_in_vain(job, one) for one in (process, *job.children(process)))


def _passes_little_on_gloo(state: State) -> bool:
    """Whether a thread is gloo's, and moves no more than ranks do that tell each other of no news."""
    thread = state.thread
    if thread is None or not thread.native or "gloo" not in (thread.name or "") or thread.activity is None:
        return False
    return thread.activity.data_bytes <= _MAX_EMPTY_MESSAGE_BYTES * thread.activity.wakeups
