"""Where a thread is in its loops that have an end. Coming to a new turn of one is work, however little it computes."""

from collections.abc import Hashable

from whyhang.collect.probe_files import SeenThread
from whyhang.collect.source import Sources, read_snippet
from whyhang.knowledge.stacks import own_code
from whyhang.knowledge.syntax import has_no_end_in_sight, loops_at
from whyhang.model import Frame, Snippet

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def iteration_of(thread: SeenThread, sources: Sources) -> Hashable:
    """Equal for the same turn of the same loops, and None where nothing is known."""
    marks = dict(thread.loop_marks)
    iteration: list[Hashable] = [] if thread.task_mark is None else [thread.task_mark]
    for frame in own_code(thread.stack) if marks else ():
        path = sources.path(frame)
        snippet = read_snippet(path, frame.file, frame.line) if path else None
        for line in _lines_that_end_loops(frame, snippet) if snippet else ():
            place = Frame(frame.file, line, frame.function)
            if place in marks:
                iteration.append((place, marks[place]))
    return tuple(iteration) or None


def _lines_that_end_loops(frame: Frame, snippet: Snippet) -> list[int]:
    """The heads of the loops around a line, and the tests that break out of them."""
    loops = loops_at(snippet)
    # A thread that is on a head is inside the iterator, which may be retrying for ever.
    lines = [loop.line for loop in loops if loop.line != frame.line and not has_no_end_in_sight(loop, (), False)]
    lines += [branch.line for branch in (*snippet.bypasses, *snippet.later_breaks) if branch.breaks]
    is_a_head = any(loop.line == frame.line for loop in loops)
    if frame.function in _COMPREHENSIONS or (" for " in snippet.text and not is_a_head):
        lines.append(frame.line)  # From Python 3.12, a comprehension has no frame of its own.
    return lines
