"""What a sampled stack is doing, and how much of a spell a rank spent waiting for the others."""

from collections.abc import Sequence

from whyhang.knowledge import syntax
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has, library_part, operation_in, own_stack, pickles_for_a_collective
from whyhang.knowledge.waits import wait_in_library
from whyhang.model import Pace, SampleWindow, Snippet, Stack
from whyhang.model.pace import Doing

_BY_WAIT: dict[str, Doing] = {
    "loader": "loader", "signal": "thread", "join": "thread", "lock": "thread", "child": "child", "pipe": "child",
    "socket": "io",
}  # fmt: skip


def doing_in(stack: Stack, line: str, sources: Sequence[Snippet] = ()) -> Doing:
    """`line` is the source of its innermost frame, the probe's aside. `sources` are those of the user's frames."""
    stack = own_stack(stack)
    if (operation := operation_in(stack)) and not pickles_for_a_collective(stack):
        return "backward" if operation == "backward" else "collective"
    if any(map(_polls_for_a_collective, sources)):
        return "collective"
    if wait := wait_in_library(library_part(stack), None, False):
        return _BY_WAIT.get(wait.kind, "")
    if syntax.waits_for_a_handle(line) and package_of(stack[0].file) != "stdlib":
        return "collective"
    if _waits_at_a_store(stack, line):
        return "collective"
    if syntax.collects_garbage(line):
        return "gc"
    in_cuda = has(stack[:1], "cuda/__init__.py") or has(stack[:1], "cuda/streams.py")
    return "sync" if in_cuda or syntax.synchronises(line) else ""


def _polls_for_a_collective(source: Snippet) -> bool:
    """Whatever a loop does that lasts until a collective has finished, it does because the others are not there."""
    heads = [loop.text for loop in syntax.loops_at(source)[:1] if loop.text.lstrip().startswith("while")]
    exits = [block.text for block in (*source.bypasses, *source.later_breaks) if block.breaks and heads]
    return any(map(syntax.polls_a_handle, (source.text, *heads, *exits)))


def _waits_at_a_store(stack: Stack, line: str) -> bool:
    """Only the other ranks set a store's keys. Its `wait` takes a list, and has no Python frame."""
    return has(stack[:1], "elastic/utils/store.py") or (not library_part(stack) and syntax.waits_for_keys(line))


def waiting_in_backward(window: SampleWindow) -> float:
    """DDP waits for its peers within the pass, in C++. Only being parked tells that from computing gradients."""
    backward = window.inside.get("backward", 0.0)
    if window.calls is None:
        return backward
    elsewhere = window.inside.get("collective", 0.0) + window.inside.get("thread", 0.0)
    return min(backward, max(window.calls.get("futex", 0.0) - elsewhere, 0.0))


def waiting_in(pace: Pace, window: SampleWindow) -> float | None:
    """On a device, the time that it had work queued. NCCL waits by spinning, so the one that idles is the late one."""
    if pace.on_device:
        return window.queued if window.gpu_busy is None else window.gpu_busy
    return window.inside.get("collective", 0.0) + waiting_in_backward(window)
