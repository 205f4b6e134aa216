"""Which of two ranks is further on in the program. One that is past a call which it has not made went round it."""

from typing import NamedTuple

from msgspec.structs import replace

from whyhang.analysis.live.causes.alignment import site
from whyhang.analysis.live.causes.branches import guard_of
from whyhang.analysis.live.causes.habits import added_call
from whyhang.analysis.live.graph import Node, Operation
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.knowledge.stacks import own_code, own_frame
from whyhang.model import Frame
from whyhang.model.states import TRANSFERS


class Outlier(NamedTuple):
    suspects: tuple[int, ...]
    passed_over: Operation | None = None
    at: Frame | None = None


def overtaken(job: JobView, operations: list[Node]) -> Outlier | None:
    """A collective whose absent members are past it: they skipped it, unless those in it have added a call."""
    for node in operations:
        operation, ahead = node.operation, node.targets
        if operation is None or operation.op in TRANSFERS or operation.position.on_device or not ahead:
            continue
        behind = operation.waiters[0]
        if not all(is_ahead(job, target, behind) for target in ahead):
            continue
        mine, theirs = (one.process.history if one.process else None for one in (behind, ahead[0]))
        if mine is None or theirs is None:
            continue
        if len(operation.waiters) <= len(ahead) and (call := added_call(mine, theirs)):
            guard = guard_of(job, call.stack, ahead[0].stack)
            if guard and guard.jumps and not guard.about_rank:  # Only a jump, and no choice of theirs, parts them.
                return Outlier(ranks_of(ahead), operation, replace(guard.frame, line=guard.block.line))
            return Outlier(ranks_of(operation.waiters), operation, own_frame(call.stack))
        if len(operation.waiters) > len(ahead) or site(operation.position.call) in map(site, theirs.calls):
            return Outlier(ranks_of(ahead), operation)
    return None


def is_ahead(job: JobView, one: Node, other: Node) -> bool | None:
    """By the counters of the loops that both are in, and then by their lines. None where that does not tell."""
    for mine, theirs in zip(own_code(one.stack)[::-1], own_code(other.stack)[::-1], strict=False):
        blocks, beside = job.source(mine).blocks, job.source(theirs).blocks
        if (mine.file, mine.function) != (theirs.file, theirs.function) or not job.source(mine).text:
            return None
        for loop in (block for block in blocks[::-1] if block.kind == "loop" and block in beside):
            own, others = (_turn(node, Frame(mine.file, loop.line, mine.function)) for node in (one, other))
            if own is None or others is None:
                return None
            if own != others:
                return own > others
        if mine != theirs:
            in_two_arms = any(a.line == b.line and a.kind != b.kind for a in blocks for b in beside)
            return None if in_two_arms or not job.source(theirs).text else mine.line > theirs.line
    return None


def _turn(node: Node, loop: Frame) -> int | None:
    return dict(node.thread.iterations).get(loop) if node.thread else None
