"""Where a thread is in its loops that have an end. Coming to a new turn of one is work, however little it computes."""

from collections.abc import Hashable, Sequence

from whyhang.collect.source import Sources, read_snippet
from whyhang.knowledge.stacks import own_code
from whyhang.knowledge.syntax import has_no_end_in_sight, loops_at
from whyhang.model import Frame, Stack


def turn_of(stack: Stack, marks: Sequence[tuple[Frame, int]], sources: Sources) -> Hashable:
    """Equal for the same turn of the same loops, and None where nothing is known. `marks` are the probe's."""
    by_head, turn = dict(marks), []
    for frame in own_code(stack) if marks else ():
        path = sources.path(frame)
        snippet = read_snippet(path, frame.file, frame.line) if path else None
        for loop in loops_at(snippet) if snippet else ():
            head = Frame(frame.file, loop.line, frame.function)
            # A thread on the head itself is inside the iterator, which may be retrying for ever.
            if loop.line != frame.line and head in by_head and not has_no_end_in_sight(loop, (), flags_too=False):
                turn.append((head, by_head[head]))
    return tuple(turn) or None
