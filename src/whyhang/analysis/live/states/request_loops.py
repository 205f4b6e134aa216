"""Loops that take one request after another. Unlike a monitor's, such a loop may break off at a word to stop."""

from typing import NamedTuple

from whyhang.knowledge.heads import head_of
from whyhang.knowledge.stacks import deciding_code
from whyhang.knowledge.syntax import loops_at
from whyhang.model import Block, Frame, Job, Stack


class Loop(NamedTuple):
    """A loop, and the frame of a stack that is in it."""

    block: Block
    frame: Frame


def loops_on(job: Job, stack: Stack) -> list[Loop]:
    """Return the loops that a stack is seen to be in, innermost first. A library's count if their source was read."""
    return [Loop(block, frame) for frame in deciding_code(stack) for block in loops_at(job.source(frame))]


def takes_what_comes(job: Job, stack: Stack) -> bool:
    """Whether a stack is in a loop, and in none that works through a range or a list."""
    loops = loops_on(job, stack)
    return bool(loops) and all(map(_is_open_ended, loops))


def is_in_a_training_loop(job: Job, stack: Stack) -> bool:
    """Whether the source of a loop on a stack has a backward pass. That shows training where no step is counted."""
    return any(loop.block.trains for loop in loops_on(job, stack))


def _is_open_ended(loop: Loop) -> bool:
    head = head_of(loop.block)
    awaits_its_item = loop.frame.line <= (loop.block.head_end or loop.block.line)
    return head.is_while or head.form == "endless_iterator" or awaits_its_item
