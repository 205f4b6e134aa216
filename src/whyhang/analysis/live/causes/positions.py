"""Comparing two stacks as positions in one program: where they part, and which of them comes first."""

from typing import NamedTuple

from whyhang.analysis.live.causes.branches import head_of, in_same_function, is_an_expression, loops_around
from whyhang.knowledge.stacks import deciding_code, own_stack
from whyhang.model import Block, Frame, Job, Stack


class Fork(NamedTuple):
    """The first frames, from the outside, at which two stacks differ."""

    depth: int
    """How many frames they share."""
    mine: Frame
    theirs: Frame

    @property
    def is_within_one_function(self) -> bool:
        return in_same_function(self.mine, self.theirs)


class Loop(NamedTuple):
    """A loop as one chain of calls reaches it. The same loop under another caller is another one."""

    callers: Stack
    """The frames of `path_of` above the loop's function."""
    head: Frame
    block: Block

    def holds(self, stack: Stack) -> bool:
        path = path_of(stack)
        depth = len(self.callers)
        if len(path) <= depth or path[:depth] != self.callers:
            return False
        return in_same_function(path[depth], self.head) and self.block.line <= path[depth].line <= self.block.end


def path_of(stack: Stack) -> Stack:
    """Return the frames of the user's code and of libraries above torch, outermost first."""
    return deciding_code(stack)[::-1]


def fork_of(stack: Stack, other: Stack) -> Fork | None:
    """Return where the paths of two stacks part, or None if one is the beginning of the other."""
    return _first_difference(path_of(stack), path_of(other))


def fork_anywhere(stack: Stack, other: Stack) -> Fork | None:
    """Return where two stacks part, within torch if they do nowhere else. They must begin alike."""
    fork = fork_of(stack, other)
    if fork and (fork.depth > 0 or fork.is_within_one_function):
        return fork
    fork = _first_difference(own_stack(stack)[::-1], own_stack(other)[::-1])
    return fork if fork and fork.is_within_one_function else None


def _first_difference(path: Stack, other_path: Stack) -> Fork | None:
    for depth, (mine, theirs) in enumerate(zip(path, other_path, strict=False)):
        if mine != theirs:
            return Fork(depth, mine, theirs)
    return None


def precedes(job: Job, stack: Stack, other: Stack) -> bool:
    """Whether one pass through the program comes to `stack` and later to `other`. Without their source, it is False."""
    fork = fork_of(stack, other)
    if fork is None or not fork.is_within_one_function or fork.mine.line > fork.theirs.line:
        return False
    has_source = bool(job.source(fork.mine).text and job.source(fork.theirs).text)
    return has_source and not are_in_two_arms(job, fork.mine, fork.theirs)


def comes_first(job: Job, stack: Stack, other: Stack, *, start: Stack) -> bool:
    """Whether a rank that leaves `start` comes to `stack` before `other`, going round the loops if it has to."""
    if precedes(job, start, stack) and precedes(job, stack, other):
        return True
    if not any(loop.holds(stack) and loop.holds(other) for loop in loops_of(job, start)):
        return False
    # One of the two, or both, lie in the next iteration.
    return precedes(job, other, start) and (precedes(job, start, stack) or precedes(job, stack, other))


def are_in_two_arms(job: Job, one: Frame, other: Frame) -> bool:
    """Whether two lines are in different arms of one `if`, so that neither comes after the other."""
    for block in job.source(one).blocks:
        if any(theirs.line == block.line and theirs.kind != block.kind for theirs in job.source(other).blocks):
            return True
    return False


def loops_of(job: Job, stack: Stack) -> list[Loop]:
    """Return the loops that a stack is in, outermost first."""
    path = path_of(stack)
    loops = []
    for depth, frame in enumerate(path):
        if not is_an_expression(frame):
            loops += [Loop(path[:depth], head_of(block, frame), block) for block in reversed(loops_around(job, frame))]
    return loops
