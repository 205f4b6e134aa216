"""What the source around two different calls says about why ranks took different ways."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from whyhang.analysis.live.causes.origins.outcomes import was_taken_alike
from whyhang.knowledge.heads import runs_over_a_display
from whyhang.knowledge.stacks import name_of, own_code
from whyhang.knowledge.syntax import (
    depends_on_the_rank,
    has_a_fixed_length,
    is_alike_on_all_ranks,
    jumps_on_its_own_line,
    tests_only_settings,
)
from whyhang.model import Block, Fact, Frame, Job, Stack, Thread


class Guard(NamedTuple):
    """A branch that decides whether the call on `frame` is made."""

    frame: Frame
    block: Block
    jumps: bool
    """Whether the branch leaves before the call, rather than enclosing it."""

    @property
    def about_rank(self) -> bool:
        return depends_on_the_rank(self.block)

    @property
    def head(self) -> Frame:
        """The line of the branch's condition."""
        return head_of(self.block, self.frame)


class OwnFrame(NamedTuple):
    """A frame that one stack has and another lacks."""

    frame: Frame
    beside: Frame | None
    """The other stack's line in the same call of the same function, if it is in that."""


def head_of(block: Block, frame: Frame) -> Frame:
    """Return the first line of a block in the function of `frame`."""
    return Frame(frame.file, block.line, frame.function)


def in_same_function(one: Frame, other: Frame) -> bool:
    return one.file == other.file and one.function == other.function


def loops_around(job: Job, frame: Frame) -> list[Block]:
    """Return the loops that enclose a line within its function, innermost first."""
    return [block for block in job.source(frame).blocks if block.kind == "loop"]


def _frame_in_function(stack: Stack, function: Frame) -> Frame | None:
    return next((frame for frame in own_code(stack) if in_same_function(frame, function)), None)


def own_part(stack: Stack, other: Stack) -> list[OwnFrame]:
    """Return the user's frames of `stack`, from the first that differs from `other` inwards."""
    mine = own_code(stack)[::-1]
    theirs = own_code(other)[::-1]
    for depth, (frame, their_frame) in enumerate(zip(mine, theirs, strict=False)):
        if frame != their_frame:
            beside = their_frame if in_same_function(frame, their_frame) else None
            return [OwnFrame(frame, beside), *(OwnFrame(inner, None) for inner in mine[depth + 1 :])]
    return [OwnFrame(frame, None) for frame in mine[len(theirs) :]]


def guard_of(job: Job, stack: Stack, other: Stack) -> Guard | None:
    """Return the branch that most likely let `stack` make its call and not `other`."""
    guards = guards_of(job, stack, other)
    return guards[0] if guards else None


def guards_of(
    job: Job, stack: Stack, other: Stack, *, by_settings: bool = False, ignores: Callable[[Guard], bool] | None = None
) -> list[Guard]:
    """Return the branches that can let `stack` make its call and not `other`. One that tests the rank comes first.

    A test of the settings alone counts only with `by_settings`, and where no other branch can be the one.
    """
    of_rank = []
    of_data = []
    of_settings = []
    for guard in _branches_between(job, stack, other):
        if ignores and ignores(guard):
            continue
        around = job.source(guard.frame).blocks
        if guard.about_rank:
            of_rank.append(guard)
        elif is_alike_on_all_ranks(guard.block, around):
            continue
        elif tests_only_settings(guard.block, around):
            of_settings.append(guard)
        else:
            of_data.append(guard)
    of_data.sort(key=lambda guard: not guard.block.reads_a_clock)
    if of_rank or of_data or not by_settings:
        return of_rank + of_data
    return [guard for guard in of_settings if not guard.jumps]


def may_differ(job: Job, guard: Guard) -> bool:
    """Whether a branch or a loop depends on more than the settings, the launch and the counters of loops."""
    if guard.about_rank:
        return True
    if guard.block.kind == "loop":
        return not has_a_fixed_length(guard.block) and not runs_over_a_display(guard.block)
    return not tests_only_settings(guard.block, job.source(guard.frame).blocks)


def _branches_between(job: Job, stack: Stack, other: Stack) -> list[Guard]:
    """Return each branch that encloses the call of `stack` alone, or can jump over it, whatever it tests."""
    guards = []
    for frame, beside in own_part(stack, other):
        if frame.function.endswith("<lambda>"):
            continue  # The branches around its line decided whether it was made, and not whether it is called.
        snippet = job.source(frame)
        shared = job.source(beside).blocks
        for block in snippet.blocks:
            if block.kind in ("if", "else", "except") and block not in shared and not tests_the_call(block, frame):
                guards.append(Guard(frame, block, jumps=False))
        for block in snippet.bypasses:
            guards.append(Guard(frame, block, jumps=True))
    return guards


def tests_the_call(block: Block, frame: Frame) -> bool:
    """Whether the call is the branch's condition, as in `if not step(): break`, and so is made either way."""
    return block.line == frame.line and jumps_on_its_own_line(block)


def has_got_past(guard: Guard, last: Stack) -> bool:
    """Whether ranks made their `last` call after a branch that jumps, and before the call that it would jump over."""
    before = _frame_in_function(last, guard.frame)
    return guard.jumps and before is not None and guard.block.line < before.line < guard.frame.line


def may_have_jumped(job: Job, guard: Guard, *, stack: Stack, last: Stack, threads: Sequence[Thread]) -> bool:
    """Whether the ranks now at `stack` can have taken a branch that jumps, since their `last` call.

    `threads` has one thread of each side, if both still stand in their calls. Otherwise it is empty.
    """
    if has_got_past(guard, last):
        return False

    loops = loops_around(job, guard.frame)
    now = _frame_in_function(stack, guard.frame)
    if not loops:
        is_past_it = now is not None and guard.block.end < now.line < guard.frame.line
        may_be_a_later_call = any(loops_around(job, frame) for frame in own_code(stack))
        return may_be_a_later_call or not is_past_it
    loop = loops[0]
    if loop not in job.source(now).blocks or guard.block.line < loop.line:
        return True

    # They are still in the loop, so a jump has taken them to another iteration.
    iterations = {dict(thread.iterations).get(head_of(loop, guard.frame)) for thread in threads}
    if iterations and None not in iterations:
        return len(iterations) > 1
    if stack != last:
        return True
    # One more iteration of an inner loop looks just like the next iteration of this one.
    their_loops = [block for frame in own_code(stack) for block in loops_around(job, frame)]
    return not their_loops or their_loops[0] == loop


def break_before(job: Job, stack: Stack, other: Stack) -> Guard | None:
    """Return a branch that leaves the loop which `stack` is in, before its call."""
    for frame, _ in own_part(stack, other):
        for block in job.source(frame).bypasses:
            if block.breaks:
                return Guard(frame, block, jumps=True)
    return None


def later_break(job: Job, stack: Stack, loop: Frame | None) -> list[Fact]:
    """Return the fact that a branch can leave `loop` after the call of `stack`, unless no rank took it."""
    for frame in own_code(stack):
        snippet = job.source(frame)
        loop_block = next((block for block in snippet.blocks if head_of(block, frame) == loop), None)
        if loop_block is None:
            continue
        for block in snippet.later_breaks:
            if block.line <= loop_block.end and not was_taken_alike(job, frame.file, block):
                return [Fact("later_break", block=block)]
    return []


def try_around(job: Job, stack: Stack, loop: Frame | None) -> Guard | None:
    """Return a `try` inside the loop, whose handler can pass over the call of `stack`."""
    if loop is None:
        return None
    frame = _frame_in_function(stack, loop)
    if frame is None:
        return None
    for block in job.source(frame).blocks:
        if block.kind == "try" and block.line > loop.line:
            return Guard(frame, block, jumps=True)
    return None


def loop_left(job: Job, stack: Stack, other: Stack, *, previous: Stack | None = None) -> Frame | None:
    """Return the head of a loop that `stack` is still in and `other` is past.

    `previous` is the last call that both made. If it is known, it has to be in that loop too.
    """
    around_previous = {(frame.file, block) for frame in own_code(previous or ()) for block in loops_around(job, frame)}
    for frame, beside in own_part(stack, other):
        if is_an_expression(frame):
            continue  # The loops around its line belong to the frame that made it.
        for loop in reversed(loops_around(job, frame)):
            if loop in job.source(beside).blocks:
                continue
            if previous is None or (frame.file, loop) in around_previous:
                return head_of(loop, frame)
    return None


def is_an_expression(frame: Frame) -> bool:
    """Whether a frame is a lambda's, a generator expression's or, before Python 3.12, a comprehension's."""
    name = name_of(frame)
    return name.startswith("<") and name != "<module>"
