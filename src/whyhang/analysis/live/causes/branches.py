"""What the source around two different calls says about why ranks took different ways."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.knowledge.stacks import own_code
from whyhang.knowledge.syntax import is_alike_on_all_ranks, tests_only_settings, tests_the_rank
from whyhang.model import Block, Fact, Frame, Job, Stack, Thread


class Guard(NamedTuple):
    """A branch that decides whether the call on `frame` is made."""

    frame: Frame
    block: Block
    jumps: bool
    """It leaves before the call, rather than enclosing it."""

    @property
    def about_rank(self) -> bool:
        return tests_the_rank(self.block.text)


def own_part(stack: Stack, other: Stack) -> list[tuple[Frame, Frame | None]]:
    """The user's frames from the last function that both stacks share inwards, with the other's frame in that one."""
    mine, theirs = own_code(stack)[::-1], own_code(other)[::-1]
    fork = next((i for i, (one, two) in enumerate(zip(mine, theirs, strict=False)) if one != two), None)
    if fork is None:
        return [(frame, None) for frame in mine[len(theirs) :]]
    shared = (mine[fork].file, mine[fork].function) == (theirs[fork].file, theirs[fork].function)
    return [(frame, theirs[fork] if i == 0 and shared else None) for i, frame in enumerate(mine[fork:])]


def guard_of(job: Job, stack: Stack, other: Stack) -> Guard | None:
    return next(iter(guards_of(job, stack, other)), None)


def guards_of(job: Job, stack: Stack, other: Stack, by_settings: bool = False) -> list[Guard]:
    """The branches that can let `stack` make its call and not `other`. One that tests the rank comes first.

    A test of the settings alone counts only `by_settings`, and where no other branch can be the one.
    """
    guards = []
    for frame, beside in own_part(stack, other):
        snippet, theirs = job.source(frame), job.source(beside)
        branches = (block for block in snippet.blocks if block.kind in ("if", "else", "except"))
        guards += [Guard(frame, b, False) for b in branches if b not in theirs.blocks and not _tests_the_call(b, frame)]
        guards += [Guard(frame, block, True) for block in snippet.bypasses]
    guards = [g for g in guards if g.about_rank or not is_alike_on_all_ranks(g.block, job.source(g.frame).blocks)]
    settings = [g for g in guards if not g.about_rank and tests_only_settings(g.block, job.source(g.frame).blocks)]
    others = [guard for guard in guards if guard not in settings]
    if others or not by_settings:
        return sorted(others, key=lambda guard: not guard.about_rank)
    return [guard for guard in settings if not guard.jumps]


def may_have_jumped(job: Job, guard: Guard, stack: Stack, last: Stack, threads: Sequence[Thread]) -> bool:
    """Whether the ranks now at `stack` can have taken a branch that jumps, since their `last` call.

    `threads` are one of theirs and one of the other side's, where those stand in their calls.
    """
    function = guard.frame.file, guard.frame.function
    now, before = (next((f for f in own_code(s) if (f.file, f.function) == function), None) for s in (stack, last))
    if before and guard.block.line < before.line < guard.frame.line:
        return False  # They had got past it.
    loop = next((block for block in job.source(guard.frame).blocks if block.kind == "loop"), None)
    if loop is None or loop not in job.source(now).blocks or guard.block.line < loop.line:
        return True
    iterations = [
        dict(thread.iterations).get(Frame(guard.frame.file, loop.line, guard.frame.function)) for thread in threads
    ]
    if iterations and None not in iterations:
        return len(set(iterations)) > 1
    # One more turn of an inner loop looks just like the next turn of this one.
    inner = (b for frame in own_code(stack) for b in job.source(frame).blocks if b.kind == "loop")
    return stack != last or next(inner, loop) == loop


def _tests_the_call(block: Block, frame: Frame) -> bool:
    """As in `if not step(): break`, where the call is made either way."""
    return block.line == frame.line and bool(re.search(r":\s*(break|continue|return)\s*(#.*)?$", block.text))


def break_before(job: Job, stack: Stack, other: Stack) -> Guard | None:
    """A branch that leaves the loop which `stack` is in, before its call."""
    frames = (frame for frame, _ in own_part(stack, other))
    return next((Guard(f, block, True) for f in frames for block in job.source(f).bypasses if block.breaks), None)


def later_break(job: Job, stack: Stack, loop: Frame | None) -> list[Fact]:
    """A branch that can leave `loop` after the call of `stack`. Nothing shows whether it was taken."""
    for frame in own_code(stack):
        snippet = job.source(frame)
        ends = [block.end for block in snippet.blocks if Frame(frame.file, block.line, frame.function) == loop]
        if found := next((block for block in snippet.later_breaks if ends and block.line <= ends[0]), None):
            return [Fact("later_break", block=found)]
    return []


def try_around(job: Job, stack: Stack, loop: Frame | None) -> Guard | None:
    """A `try` inside the loop, whose handler can pass over the call."""
    frame = next((f for f in own_code(stack) if loop and (f.file, f.function) == (loop.file, loop.function)), None)
    tries = (block for block in job.source(frame).blocks if block.kind == "try" and loop and block.line > loop.line)
    return next((Guard(frame, block, True) for block in tries if frame), None)


def loop_left(job: Job, stack: Stack, other: Stack, previous: Stack | None) -> Frame | None:
    """The head of a loop that `stack` is still in and `other` is past. `previous` is the last call they shared."""
    earlier = {(frame.file, block) for frame in own_code(previous or ()) for block in job.source(frame).blocks}
    for frame, beside in own_part(stack, other):
        for block in job.source(frame).blocks[::-1]:
            is_theirs = block in job.source(beside).blocks
            if block.kind == "loop" and not is_theirs and (previous is None or (frame.file, block) in earlier):
                return Frame(frame.file, block.line, frame.function)
    return None
