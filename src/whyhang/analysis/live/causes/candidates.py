"""What a cause makes of a bottom, and the facts that several causes need."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.analysis.live.graph import Node, RootCause
from whyhang.analysis.live.states import ranks_of
from whyhang.knowledge.stacks import in_backward, operation_in, own_code, own_frame, place_of, stack_of
from whyhang.model import Basis, Block, Cause, CollectiveId, Fact, Frame

MAX_GROUPS = 4


class Candidate(NamedTuple):
    cause: Cause
    facts: Sequence[Fact]
    suspects: Sequence[int] = ()
    went_wrong_at: Frame | None = None
    stuck_at: Frame | None = None
    basis: Basis = "observed"
    """Of the suspicion. It is inferred wherever another reading of the evidence is open."""
    involved: Sequence[int] = ()
    """Those that it holds up. `naming` adds the waiters of the bottom, and fills in the fields from `proven` on."""
    branch: Block | None = None
    divergence: CollectiveId | None = None
    proven: bool = False
    failure_signal: str = ""
    is_lead: bool = False
    """Nobody is seen to wait for it, or it may itself be waiting for the others."""
    is_aside: bool = False
    """It stands still, in a job that is waiting for work elsewhere."""
    rule: str = ""
    """The name of the rule that chose the suspects, for `--debug`."""


def call_site(node: Node) -> Frame | None:
    return place_of(stack_of(node))


def is_cut_off(node: Node) -> bool:
    """ZeroMQ does not tell a socket's user that the other end has gone. It waits for another to come."""
    call = node.thread.syscall if node.thread and node.wait.variety == "zeromq" else None
    files = node.process.files if node.process and call else ()
    return call is not None and not any(file.name in call.files and (file.peer or file.address) for file in files)


def waiting(nodes: Sequence[Node]) -> list[Fact]:
    """One fact for each place in which ranks wait, the most crowded first."""
    alike: dict[object, list[Node]] = {}
    for node in nodes:
        if node.position or node.stack:
            clash = next((t for t in node.targets[:1] if t.operation and t.operation.rivals), None)
            op = node.position and node.position.call.op
            alike.setdefault((op, own_code(stack_of(node)), clash), []).append(node)
    # A chain of waits reads from the culprit outwards, as `nodes` are ordered.
    groups = list(alike.values()) if len(alike) > 2 else sorted(alike.values(), key=lambda group: -len(group))
    rest = [node for group in groups[MAX_GROUPS:] for node in group]
    facts = list(map(_waiting_in, groups[:MAX_GROUPS]))
    if rest:
        facts.append(Fact("waiting_elsewhere", states=rest))
    if any(map(_sets_up_a_communicator, nodes)):
        facts.append(Fact("first_collective"))
    return facts


def _sets_up_a_communicator(node: Node) -> bool:
    """NCCL connects the members in a group's first collective, which blocks the host (NCCL 2.22 to 2.30)."""
    position = node.position
    if position is None or position.pending is None or not position.on_device:
        return False
    return position.pending.seq == 1 and node.frame == own_frame(position.call.stack)


def is_unplaced(node: Node) -> bool:
    """Its call was recorded without frames, as torch's worker server sends it, and its host has since left the call."""
    position = node.position
    if position is None or position.pending is None or not position.on_device or node.thread is None:
        return False
    has_left = bool(node.stack) and operation_in(node.stack) is None
    return has_left and not position.call.stack and not position.call.in_backward


def _waiting_in(nodes: list[Node]) -> Fact:
    position, stack, host = nodes[0].position, stack_of(nodes[0]), nodes[0].frame
    if position is None:
        return Fact("standing", states=nodes, stack=stack)
    if position.on_device and position.call.in_backward and not in_backward(stack):
        stack = position.call.stack  # Autograd's thread has no frames, and the host has left the backward pass.
    if is_unplaced(nodes[0]):
        stack = ()
    one_size = all(node.position and node.position.call.shape == position.call.shape for node in nodes)
    pending = position.pending if position.pending and len({id(node.targets[0]) for node in nodes}) == 1 else None
    peers = [position.peer] if len(nodes) == 1 and position.peer is not None else []
    fact = Fact("waiting", (), peers, nodes, position.call if one_size else replace(position.call, shape=None))
    fact = fact._replace(stack=stack, at=host if position.on_device and host != own_frame(stack) else None)
    return fact._replace(group=pending.group, number=pending.seq) if pending else fact


def held_up(root_cause: RootCause, suspects: Iterable[int]) -> list[Fact]:
    blamed = set(suspects)
    others = [node for node in root_cause.waiters if node.rank not in blamed and node.position]
    ops = dict.fromkeys(node.position.call.op for node in others if node.position)
    return [Fact("held_up", states=others, names=list(ops)[:2])] * bool(others)


def blameless(root_cause: RootCause, cause: Cause, kind: str) -> Candidate:
    at = call_site(root_cause.waiters[0]) if root_cause.waiters else None
    return Candidate(cause, [Fact(kind), *waiting(root_cause.waiters)], stuck_at=at, basis="inferred")


def others_than(nodes: Iterable[Node], ranks: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(ranks_of(nodes)) - set(ranks)))
