"""The ranks of a server that wait for another to pass on its next request, as in tensor parallelism by hand."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.states.request_loops import is_in_a_training_loop, loops_on, takes_what_comes
from whyhang.knowledge import waits
from whyhang.knowledge.heads import head_of
from whyhang.knowledge.operations import RECEIVING
from whyhang.knowledge.stacks import own_code, stack_of
from whyhang.model import Call, History, Job, Kind, Stack
from whyhang.model.history import unpack_calls
from whyhang.model.states import GPU_WAIT, HANDLE_WAIT

_MAY_RECEIVE = RECEIVING | {GPU_WAIT, HANDLE_WAIT}
"""Without a history, the last two are all that shows of a call from which the host has gone on."""


def awaits_a_message(job: Job, node: Node) -> bool:
    """Whether a thread waits to be sent something by another rank, at the start of a round of an open-ended loop."""
    if operation_of(node) not in _MAY_RECEIVE:
        return False
    stack = stack_of(node)
    if not takes_what_comes(job, stack) or is_in_a_training_loop(job, stack):
        return False
    return not _has_begun_a_round(job, node)


def operation_of(node: Node) -> str | None:
    """Return the operation that a thread waits in, whether or not its rank is known."""
    if node.position:
        return node.position.call.op
    return node.wait.target if node.wait.type is waits.PEERS else None


def senders_to(follower: Node) -> list[Node]:
    """Return what a thread waits for in the end, through operations and through any ranks that wait in them.

    That is nothing for a cycle, for an operation that lacks nobody, and for one on which its members disagree.
    """
    below = reachable([follower], lambda node: node.leads if node.operation or node.position else ())
    if any(node.operation and (node.operation.rivals or not node.leads) for node in below):
        return []
    return [node for node in below if not node.operation and not node.position]


def time_out_s(follower: Node) -> float | None:
    """Return the time-out of the operation that a thread waits in, if that was recorded."""
    pending = follower.position.pending if follower.position else None
    return pending.timeout_s if pending else None


def _has_begun_a_round(job: Job, node: Node) -> bool:
    """Whether a rank has just received something further up in its `while True`, and so waits for the rest of it."""
    history = node.process.history if node.process else None
    if history is None or node.kind is not Kind.COLLECTIVE:
        return False
    stack = stack_of(node)
    previous = _last_call_elsewhere(history, own_code(stack))
    outermost = loops_on(job, stack)[-1]
    if previous is None or previous.op not in RECEIVING or head_of(outermost.block).form != "always":
        return False
    is_in_the_loop = False
    for earlier, present in zip(reversed(own_code(previous.stack)), reversed(own_code(stack)), strict=False):
        if (earlier.file, earlier.function) != (present.file, present.function):
            return False
        if present == outermost.frame:
            is_in_the_loop = earlier.line >= outermost.block.line
        if earlier != present:
            return is_in_the_loop and earlier.line < present.line
    return False


def _last_call_elsewhere(history: History, place: Stack) -> Call | None:
    calls = (history.calls[index] for index in reversed(unpack_calls(history.order)))
    return next((call for call in calls if own_code(call.stack) != place), None)
