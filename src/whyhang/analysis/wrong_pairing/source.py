"""What the source says of two calls: whether they stand in for each other, and what can lead past one of them."""

from whyhang.analysis.live.causes.branches import Guard, may_differ
from whyhang.knowledge.heads import calls_in, head_of
from whyhang.knowledge.stacks import deciding_code, own_code, place_of
from whyhang.model import Block, Call, Frame, Job, Snippet, Stack


def has_source(job: Job, call: Call) -> bool:
    """Whether the user's lines of a call could be read. Those of a file that was edited after the launch cannot."""
    return all(job.source(frame).text for frame in own_code(call.stack))


def _own_part(stack: Stack, other: Stack) -> Stack:
    """Return the frames of a stack from the innermost to the one at which it parts from the other."""
    shared = 0
    for ours, theirs in zip(reversed(stack), reversed(other), strict=False):
        if ours != theirs:
            break
        shared += 1
    return stack[: len(stack) - shared]


def _lines_where_they_part(job: Job, one: Call, other: Call) -> tuple[Snippet, Snippet] | None:
    """Return the two lines of one function from which the calls were made, if their source is known."""
    our_stack = deciding_code(one.stack)
    their_stack = deciding_code(other.stack)
    ours = _own_part(our_stack, their_stack)
    theirs = _own_part(their_stack, our_stack)
    if not ours or not theirs or (ours[-1].file, ours[-1].function) != (theirs[-1].file, theirs[-1].function):
        return None
    lines = job.source(ours[-1]), job.source(theirs[-1])
    return lines if all(line.text for line in lines) else None


def _own_blocks(line: Snippet, other: Snippet) -> list[Block]:
    """Return the branches, loops and handlers that are around one line and not around the other."""
    return [block for block in line.blocks if block.kind != "with" and block not in other.blocks]


def _replaces(line: Snippet, other: Snippet) -> bool:
    """Whether a line runs in place of the other: in its `else`, in a handler, or in a branch that jumps over it."""
    branches = {block.line for block in other.blocks if block.kind == "if"}
    bypasses = {block.line for block in other.bypasses}
    for block in _own_blocks(line, other):
        if block.kind == "except" or block.line in bypasses or (block.kind == "else" and block.line in branches):
            return True
    return False


def is_a_retry(job: Job, call: Call, *, previous: Call, beside: Call) -> bool:
    """Whether a handler repeats the call that its `try` has just made, and so does not stand in for the one beside."""
    with_previous = _lines_where_they_part(job, call, previous)
    with_beside = _lines_where_they_part(job, call, beside)
    if with_previous is None or with_beside is None or with_previous[0] != with_beside[0]:
        return False
    line, tried = with_previous
    handler = next((block for block in _own_blocks(line, tried) if block.kind == "except"), None)
    if handler is None or calls_in(line.text) != calls_in(tried.text):
        return False
    was_tried = any(block.kind == "try" and block.line < handler.line <= block.end for block in tried.blocks)
    other = with_beside[1]
    return was_tried and not _may_be_cut_off(other, line, handler) and not guards_of(job, beside, call)


def _may_be_cut_off(line: Snippet, in_handler: Snippet, handler: Block) -> bool:
    """Whether an error can keep a rank from a line. The `else` of a `try` is no block, so only its indent shows it."""
    return bool(_own_blocks(line, in_handler)) or _indent(line.text) > _indent(handler.text)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def are_alternatives(job: Job, one: Call, other: Call) -> bool:
    """Whether the source shows that a rank makes either one of two calls, as in the two arms of an `if`."""
    lines = _lines_where_they_part(job, one, other)
    return lines is not None and (_replaces(*lines) or _replaces(*reversed(lines)))


def are_in_sequence(job: Job, one: Call, other: Call) -> bool:
    """Whether the source shows two calls to follow each other: one can be left out, and the other cannot."""
    if _lines_where_they_part(job, one, other) is None:
        return False
    # Two calls of which neither has a guard may be two cases of a `match`, which is not saved as a block.
    return _can_be_passed(job, one, other) != _can_be_passed(job, other, one)


def can_both_be_passed(job: Job, one: Call, other: Call) -> bool:
    """Whether each of two calls has a branch or a loop of its own, that ranks can take differently."""
    return all(_that_may_differ(job, guards_of(job, *calls)) for calls in ((one, other), (other, one)))


def share_a_test(job: Job, one: Call, other: Call) -> bool:
    """Whether two calls are under different tests of the same variables, as in `if done:` and `if not done:`."""
    lines = _lines_where_they_part(job, one, other)
    if lines is None:
        return False
    ours, theirs = (
        {head_of(block).names for block in _own_blocks(line, beside) if block.kind == "if"}
        for line, beside in (lines, lines[::-1])
    )
    return not ours.isdisjoint(theirs)


def part_at_a_guard(job: Job, one: Call, other: Call) -> bool:
    """Whether what can leave a call out is in the very function that makes both, and not in one that it calls."""
    lines = _lines_where_they_part(job, one, other)
    if lines is None:
        return False
    ours, theirs = lines
    return bool(_own_blocks(ours, theirs) or _own_blocks(theirs, ours)) or ours.bypasses != theirs.bypasses


def _can_be_passed(job: Job, call: Call, beside: Call) -> bool:
    return bool(guards_of(job, call, beside))


def guards_of(job: Job, call: Call, beside: Call) -> list[tuple[Frame, Block]]:
    """Return what may lead a rank past a call and on to the one `beside` it, the innermost first."""
    frames = _own_part(own_code(call.stack), own_code(beside.stack))
    passed = [job.source(frame) for frame in own_code(beside.stack)]
    guards = []
    for frame in frames:
        line = job.source(frame)
        known = [block for other in passed if other.file == line.file for block in (*other.blocks, *other.bypasses)]
        for block in (*line.blocks, *line.bypasses):
            if block.kind != "with" and block not in known:
                guards.append((frame, block))
    return guards


def ways_past(job: Job, call: Call, beside: Call) -> list[tuple[Frame, Block]]:
    """Return the guards of a call that ranks can take differently. With none, one can have left out the iteration."""
    own = _that_may_differ(job, guards_of(job, call, beside))
    if own:
        return own
    around = []
    for frame in own_code(call.stack):
        line = job.source(frame)
        blocks = sorted((*line.blocks, *line.bypasses), key=lambda block: -block.line)
        around += [(frame, block) for block in blocks if block.kind != "with"]
    outermost_loop = max((index for index, (_, block) in enumerate(around) if block.kind == "loop"), default=0)
    return _that_may_differ(job, [(frame, block) for frame, block in around[:outermost_loop] if block.kind != "loop"])


def _that_may_differ(job: Job, guards: list[tuple[Frame, Block]]) -> list[tuple[Frame, Block]]:
    return [
        (frame, block)
        for frame, block in guards
        if block.kind == "try" or may_differ(job, Guard(frame, block, jumps=False))
    ]


def place_beside(job: Job, call: Call, beside: Call) -> Frame | None:
    """Return the line that sets a call apart from another: one under a branch, rather than one in a shared helper."""
    guards = ways_past(job, call, beside)
    branches = [frame for frame, block in guards if block.kind != "loop"]
    if guards:
        return branches[0] if branches else guards[0][0]
    own = _own_part(own_code(call.stack), own_code(beside.stack))
    return own[-1] if own else place_of(call.stack)
