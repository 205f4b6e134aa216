"""The candidate that a root cause becomes, and the facts that several causes need."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.analysis.live.graph import Node, RootCause
from whyhang.analysis.live.states import ranks_of
from whyhang.knowledge import waits
from whyhang.knowledge.stacks import in_backward, operation_in, own_code, own_frame, place_of, stack_of
from whyhang.model import Basis, Block, Cause, CollectiveId, Fact, Frame, History, Position, Stack

MAX_GROUPS = 4
"""How many groups of ranks a report describes one by one, so that it stays short however large the job is."""
MAX_OPERATION_NAMES = 2
"""How many kinds of operation one sentence lists."""


class Candidate(NamedTuple):
    """A possible explanation of a hang or a failure. `blame.py` ranks the candidates and makes findings of them."""

    cause: Cause
    facts: Sequence[Fact]
    suspects: Sequence[int] = ()
    went_wrong_at: Frame | None = None
    stuck_at: Frame | None = None
    basis: Basis = "observed"
    """What the suspicion rests on. It is inferred wherever the evidence can be read another way."""
    involved: Sequence[int] = ()
    """The ranks that are held up. `naming.py` adds the root cause's waiters, and sets `proven` to `is_aside`."""
    branch: Block | None = None
    """The branch that made the ranks take different ways."""
    divergence: CollectiveId | None = None
    """The collective at which the ranks first differed."""
    proven: bool = False
    is_lead: bool = False
    """Whether it is only a hint: nobody is seen to wait for it, or it may itself be waiting for the others."""
    is_aside: bool = False
    """Whether it stands still in a job that is waiting for work elsewhere."""
    rule: str = ""
    """The name of the rule that chose the suspects, for `--debug`."""
    in_library: Frame | None = None
    """The line of a third-party package at which the cause lies, if it lies in one."""


def call_site(node: Node) -> Frame | None:
    """Return the line at which a waiting thread made its call."""
    return place_of(stack_of(node))


def history_of(node: Node) -> History | None:
    return node.process.history if node.process else None


def is_on_device(node: Node) -> bool:
    """Whether a thread waits in an operation that its GPU runs."""
    return node.position is not None and node.position.on_device


def first_of_ranks(nodes: Iterable[Node], ranks: Sequence[int], default: Node) -> Node:
    """Return the first node that belongs to one of `ranks`."""
    wanted = set(ranks)
    return next((node for node in nodes if node.rank in wanted), default)


def others_than(nodes: Iterable[Node], ranks: Iterable[int]) -> tuple[int, ...]:
    """Return the ranks of `nodes` that are not among `ranks`."""
    return tuple(sorted(set(ranks_of(nodes)) - set(ranks)))


def is_cut_off(node: Node) -> bool:
    """Whether a thread waits on a ZeroMQ socket that has no connection left.

    ZeroMQ does not tell a socket's user that the other end has gone. It waits for another to come.
    """
    if node.wait.type is not waits.ZEROMQ or node.thread is None or node.thread.syscall is None:
        return False
    open_files = node.process.files if node.process else ()
    awaited = [file for file in open_files if file.name in node.thread.syscall.files]
    return not any(file.peer or file.address for file in awaited)


def is_unplaced(node: Node) -> bool:
    """Whether nothing shows the line of the call that a thread's GPU waits in.

    The call was recorded without frames, as torch's worker server sends it, and the host has since left the call.
    """
    position = node.position
    if position is None or position.pending is None or not position.on_device or node.thread is None:
        return False
    host_has_left = bool(node.stack) and operation_in(node.stack) is None
    return host_has_left and not position.call.stack and not position.call.in_backward


def waiting(nodes: Sequence[Node]) -> list[Fact]:
    """Return one fact for each place in which `nodes` wait."""
    groups = _group_by_place(nodes)
    if len(groups) <= 2:
        # More places make a chain of waits, which reads best from the culprit outwards, as `nodes` are ordered.
        groups.sort(key=len, reverse=True)
    facts = [_waiting_in(group) for group in groups[:MAX_GROUPS]]
    rest = [node for group in groups[MAX_GROUPS:] for node in group]
    if rest:
        facts.append(Fact("waiting_elsewhere", states=rest))
    if any(map(_sets_up_a_communicator, nodes)):
        facts.append(Fact("first_collective"))
    return facts


def _group_by_place(nodes: Sequence[Node]) -> list[list[Node]]:
    """Group threads by operation and line. Calls that cannot pair stay apart, even on one line."""
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        if node.position is None and not node.stack:
            continue
        op = node.position.call.op if node.position else None
        key = (op, own_code(stack_of(node)), _disputed_operation(node))
        groups.setdefault(key, []).append(node)
    return list(groups.values())


def _disputed_operation(node: Node) -> Node | None:
    """Return the operation that a thread waits in, if other members gave its number to a different call."""
    if not node.targets:
        return None
    target = node.targets[0]
    return target if target.operation and target.operation.rivals else None


def _sets_up_a_communicator(node: Node) -> bool:
    """Whether a host is in its group's first collective, which blocks while NCCL (2.22 to 2.30) connects the group."""
    position = node.position
    if position is None or position.pending is None or not position.on_device:
        return False
    return position.pending.seq == 1 and node.frame == own_frame(position.call.stack)


def _waiting_in(nodes: list[Node]) -> Fact:
    """Describe threads that wait in one place, with only the details that are true of them all."""
    first = nodes[0]
    position = first.position
    if position is None:
        return Fact("standing", states=nodes, stack=stack_of(first))

    call = position.call
    if not all(node.position and node.position.call.shape == call.shape for node in nodes):
        call = replace(call, shape=None)
    stack = _stack_of_the_call(first, position)
    fact = Fact("waiting", states=nodes, call=call, stack=stack)

    if len(nodes) == 1 and position.peer is not None:
        fact = fact._replace(others=[position.peer])
    if position.on_device and first.frame != own_frame(stack):
        fact = fact._replace(at=first.frame)
    if position.pending and len({node.targets[0] for node in nodes}) == 1:
        fact = fact._replace(group=position.pending.group, number=position.pending.seq)
    return fact


def _stack_of_the_call(node: Node, position: Position) -> Stack:
    if is_unplaced(node):
        return ()
    stack = stack_of(node)
    if position.on_device and position.call.in_backward and not in_backward(stack):
        return position.call.stack  # Autograd's thread has no frames, and the host has left the backward pass.
    return stack


def held_up(root_cause: RootCause, suspects: Iterable[int]) -> list[Fact]:
    """Return the fact that ranks other than `suspects` wait in collectives, if any do."""
    blamed = set(suspects)
    others = [node for node in root_cause.waiters if node.rank not in blamed and node.position]
    if not others:
        return []
    ops = list(dict.fromkeys(node.position.call.op for node in others if node.position))
    return [Fact("held_up", states=others, names=ops[:MAX_OPERATION_NAMES])]


def blameless(root_cause: RootCause, cause: Cause, kind: str) -> Candidate:
    """Return a candidate that says who waits where, under a fact of this `kind`, and accuses nobody."""
    stuck_at = call_site(root_cause.waiters[0]) if root_cause.waiters else None
    return Candidate(cause, [Fact(kind), *waiting(root_cause.waiters)], stuck_at=stuck_at, basis="inferred")
