"""Where a thread is in its loops that have an end. Coming to a new iteration is work, however little it computes."""

from collections.abc import Hashable

from whyhang.collect.probe_files import SeenThread
from whyhang.collect.source import Sources, read_snippet
from whyhang.knowledge.stacks import own_code
from whyhang.knowledge.syntax import breaks_at, has_no_end_in_sight, loops_at
from whyhang.model import Frame, Snippet

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def iteration_of(thread: SeenThread, sources: Sources) -> Hashable:
    """Return a value that is equal for the same iteration of the same loops, or None where nothing is known."""
    iteration: list[Hashable] = []
    if thread.task_mark is not None:
        iteration.append(thread.task_mark)
    marks = dict(thread.loop_marks)
    frames = own_code(thread.stack) if marks else ()
    for frame in frames:
        path = sources.path(frame)
        snippet = read_snippet(path, frame.file, frame.line) if path else None
        if snippet is None:
            continue
        for line in _lines_that_end_loops(frame, snippet):
            place = Frame(frame.file, line, frame.function)
            if place in marks:
                iteration.append((place, marks[place]))
    return tuple(iteration) or None


def _lines_that_end_loops(frame: Frame, snippet: Snippet) -> list[int]:
    """Return the lines of the heads of the loops around a frame's line, and of the tests that break out of them."""
    lines = []
    is_on_a_head = False
    for loop in loops_at(snippet):
        if loop.line == frame.line:
            is_on_a_head = True  # The thread is inside the iterator, which may be retrying for ever.
        elif not has_no_end_in_sight(loop, exits=(), flags_too=False):
            lines.append(loop.line)
    lines += [branch.line for branch in breaks_at(snippet)]
    # From Python 3.12, a comprehension has no frame of its own.
    is_an_inlined_comprehension = " for " in snippet.text and not is_on_a_head
    if frame.function in _COMPREHENSIONS or is_an_inlined_comprehension:
        lines.append(frame.line)
    return lines
