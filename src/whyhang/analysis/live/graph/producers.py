"""What is seen of the threads that may be meant to feed a queue or set an event, where something waits for that."""

from whyhang.analysis.live.graph.connections import clients_of
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.resting import is_at_a_request
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.states.request_loops import loops_on, takes_what_comes
from whyhang.knowledge import syntax, waits
from whyhang.knowledge.stacks import own_code
from whyhang.model import Error, Kind

_NEVER_FOR_LIFE = (Kind.COLLECTIVE, Kind.LOCK, Kind.FILE_LOCK, Kind.LOADER, Kind.STORE, Kind.DEVICE, Kind.DISK)
_SENDING_S = 1.0
"""A producer's last part can go out this long after it has died."""


def has_a_blocked_producer(around: Surroundings, waiter: Node) -> bool:
    """Whether something that may be meant to end a wait is held up in the middle of its work."""
    others = [other for other in around.in_own_code(waiter.process) if other is not waiter]
    others = [other for other in others if not is_at_a_request(other) and not around.is_beside(other, waiter)]
    return any(_is_held_up(around, other, waiter) for other in others)


def _is_held_up(around: Surroundings, node: Node, waiter: Node) -> bool:
    """Whether a thread or a task has work left. One that listens to something for life has none."""
    if node.kind in _NEVER_FOR_LIFE or node.wait.type is waits.ASYNC_LOCK:
        return True
    if node.kind in (Kind.RUNNING, Kind.GIL, Kind.POLL, Kind.EVENT_LOOP) or around.only_keeps_alive(node):
        return False
    if syntax.waits_for_ever(around.job.source(node.frame).text):
        return True
    if takes_what_comes(around.job, node.stack):
        return False
    return bool(loops_on(around.job, own_code(node.stack))) or _was_started_by(node, waiter)


def _was_started_by(node: Node, waiter: Node) -> bool:
    """Whether a thread was started from one of the functions that a waiter is in, as for a single request."""
    origin = own_code(node.thread.origin) if node.thread else ()
    functions = {(frame.file, frame.function) for frame in own_code(waiter.stack)}
    return is_at_a_request(waiter) and any((frame.file, frame.function) in functions for frame in origin)


def has_lost_a_thread(waiter: Node) -> bool:
    """Whether an error has ended a thread or a task of a waiter's process."""
    return bool(_last_errors(waiter))


def has_lost_its_producer(around: Surroundings, stream: Node) -> bool:
    """Whether an error has ended a thread or a task that was to feed a stream."""
    return any(_ended_the_producer(around, error, stream) for error in _last_errors(stream))


def _ended_the_producer(around: Surroundings, error: Error, stream: Node) -> bool:
    """Go by what the code that ended could reach. Where that is not known, no client may have had anything since."""
    condition = stream.thread.condition if stream.thread else None
    if error.reach and condition is not None:
        return condition in error.reach.conditions
    taken_at = around.job.evidence.taken_at
    if stream.process is None or error.time is None or taken_at is None:
        return False
    quiet_s = [client.quiet_s or 0 for client in clients_of(around, stream.process)]
    return bool(quiet_s) and taken_at - error.time < min(quiet_s) + _SENDING_S


def _last_errors(waiter: Node) -> list[Error]:
    errors = waiter.process.errors if waiter.process else ()
    return [error for error in errors if error.fate in ("ended_thread", "ended_task")]
