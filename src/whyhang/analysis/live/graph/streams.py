"""Handlers that stream, and wait for their next event. Nothing shows whether one is due: a feed may rest for days."""

from collections.abc import Sequence

from whyhang.analysis.live.graph.connections import has_an_unanswered_client
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.producers import has_a_blocked_producer, has_lost_its_producer
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.states.request_loops import loops_on, takes_what_comes
from whyhang.knowledge import waits
from whyhang.knowledge.server_frames import awaits_its_client, has_grpc_threads
from whyhang.knowledge.stacks import own_code
from whyhang.model import Job, Process

_WAITS_FOR_AN_EVENT = (
    waits.QUEUE_ITEM,
    waits.ASYNC_QUEUE_ITEM,
    waits.SIGNAL,
    waits.ASYNC_EVENT,
    waits.SLEEP,
    waits.POLL,
)


def streams_among(around: Surroundings, process: Process, handlers: Sequence[Node]) -> list[Node]:
    """Return those of a process's handlers that wait for an event to send, and those that only wait for them."""
    job = around.job
    streams = [handler for handler in handlers if _awaits_its_next_event(around, handler)]
    if not streams:
        return []
    callers = [handler for handler in handlers if handler not in streams and _only_relays(handler, streams)]
    is_all = len(streams) + len(callers) == len(handlers)
    # On a WebSocket, and with gRPC, the client may well have had the last word.
    answers_first = not has_grpc_threads(process) and all(_what_it_sends(job, one) != "messages" for one in streams)
    if is_all and answers_first and has_an_unanswered_client(around, process):
        return []
    return [*streams, *callers]


def _awaits_its_next_event(around: Surroundings, handler: Node) -> bool:
    if not _may_stream(around.job, handler):
        return False
    ends = [node for node in _with_awaited_tasks(handler) if not _awaited_tasks(node)]
    if not all(end.wait.type in _WAITS_FOR_AN_EVENT or awaits_its_client(end.stack) for end in ends):
        return False
    return not has_lost_its_producer(around, handler) and not has_a_blocked_producer(around, handler)


def _may_stream(job: Job, handler: Node) -> bool:
    """Whether a handler sends in an open-ended loop, or its source could not be read."""
    if not all(job.source(frame).text for frame in own_code(handler.stack)):
        return True
    return takes_what_comes(job, handler.stack) and _what_it_sends(job, handler) is not None


def _what_it_sends(job: Job, handler: Node) -> str | None:
    """Go by the outermost loop, which may only gather what a generator yields."""
    loops = loops_on(job, handler.stack)
    return loops[-1].block.sends if loops else None


def _only_relays(handler: Node, streams: Sequence[Node]) -> bool:
    return handler.frame is None or any(node in streams for node in _with_awaited_tasks(handler))


def _with_awaited_tasks(node: Node) -> list[Node]:
    return reachable([node], _awaited_tasks)


def _awaited_tasks(node: Node) -> list[Node]:
    return node.leads if node.wait.type is waits.ASYNC_RESULTS else []
