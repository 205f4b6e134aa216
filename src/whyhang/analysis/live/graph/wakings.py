"""What a handler's waking says of its request's age, where no connection does. A Unix socket keeps no times."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.states.request_loops import loops_on
from whyhang.knowledge import waits
from whyhang.knowledge.python_frames import is_stdlib_frame
from whyhang.knowledge.stacks import library_part
from whyhang.model import Job

_WAKE_ONLY_AT_THEIR_END = (
    waits.SLEEP,
    waits.SIGNAL,
    waits.QUEUE_ITEM,
    waits.FUTURE,
    waits.ASYNC_QUEUE_ITEM,
    waits.ASYNC_EVENT,
    waits.ASYNC_FUTURE,
    waits.ASYNC_RESULTS,
)


def has_woken(handler: Node, within_s: float) -> bool:
    activity = handler.thread.activity if handler.thread else None
    if activity is None:
        return False
    ago_s = activity.advanced_ago_s if handler.is_a_task else activity.woke_ago_s
    return ago_s is not None and ago_s < within_s


def waits_once_a_request(job: Job, handler: Node) -> bool:
    """Whether a handler that has woken, and is found in this wait, must have got further or be at a new request."""
    if handler.wait.type not in _WAKE_ONLY_AT_THEIR_END or loops_on(job, handler.stack):
        return False
    return all(map(is_stdlib_frame, library_part(handler.stack)))
