"""What a sampled stack is doing, and how much of a sample window a rank spent waiting for the others."""

from collections.abc import Sequence

from whyhang.knowledge import syntax
from whyhang.knowledge.python_frames import is_stdlib_frame
from whyhang.knowledge.stacks import library_part, operation_in, own_stack, pickles_for_a_collective
from whyhang.knowledge.torch_frames import is_in_cuda_call, is_in_elastic_store
from whyhang.knowledge.waits import wait_in_library
from whyhang.model import Pace, SampleWindow, Snippet, Stack
from whyhang.model.pace import Doing


def doing_in(stack: Stack, line: str, sources: Sequence[Snippet] = ()) -> Doing:
    """Return what a sampled stack is doing, or "" for the rank's own work.

    `line` is the source of its innermost frame, the probe's aside. `sources` are those of the user's frames.
    """
    stack = own_stack(stack)
    operation = operation_in(stack)
    if operation and not pickles_for_a_collective(stack):
        return "backward" if operation == "backward" else "collective"
    if any(_polls_for_a_collective(source) for source in sources):
        return "collective"
    if wait := wait_in_library(library_part(stack), call=None, wants_a_lock=False):
        return wait.general.sampled_as
    if syntax.waits_for_a_handle(line) and not is_stdlib_frame(stack[0]):
        return "collective"
    if _waits_at_a_store(stack, line):
        return "collective"
    if syntax.collects_garbage(line):
        return "gc"
    if is_in_cuda_call(stack) or syntax.synchronises(line):
        return "sync"
    return ""


def _polls_for_a_collective(source: Snippet) -> bool:
    """Whether a line, or the `while` loop around it, asks if a collective has finished.

    Whatever such a loop does, it does because the other ranks are not there.
    """
    if syntax.polls_a_handle(source.text):
        return True
    loops = syntax.loops_at(source)
    if not loops or not syntax.is_a_while_loop(loops[0]):
        return False
    return any(syntax.checks_a_handle(block) for block in (loops[0], *syntax.breaks_at(source)))


def _waits_at_a_store(stack: Stack, line: str) -> bool:
    """Whether a stack waits for a store's keys, which only the other ranks set. A store's `wait` has no frame."""
    if is_in_elastic_store(stack):
        return True
    return not library_part(stack) and syntax.waits_for_keys(line)


def waiting_in_backward(window: SampleWindow) -> float:
    """Return the share of a window that a rank spent waiting inside its backward pass.

    DDP waits for its peers within the pass, in C++. Only being parked on a futex tells that from computing gradients.
    """
    backward_share = window.inside.get("backward", 0.0)
    if window.calls is None:
        return backward_share
    parked_elsewhere = window.inside.get("collective", 0.0) + window.inside.get("thread", 0.0)
    parked_in_backward = max(window.calls.get("futex", 0.0) - parked_elsewhere, 0.0)
    return min(backward_share, parked_in_backward)


def waiting_in(pace: Pace, window: SampleWindow) -> float | None:
    """Return the share of a window that a rank spent waiting for the others.

    On a device, that is the time that it had work queued. NCCL waits by spinning, so the late rank is the idle one.
    """
    if pace.on_device:
        return window.queued if window.gpu_busy is None else window.gpu_busy
    return window.inside.get("collective", 0.0) + waiting_in_backward(window)
