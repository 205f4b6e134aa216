"""What a sampled stack is doing, and how much of a spell a rank spent waiting for the others."""

from whyhang.knowledge import syntax
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has, library_part, operation_in, own_stack, pickles_for_a_collective
from whyhang.knowledge.waits import wait_in_library
from whyhang.model import Pace, Spell, Stack
from whyhang.model.pace import Doing

_BY_WAIT: dict[str, Doing] = {
    "loader": "loader", "signal": "thread", "join": "thread", "lock": "thread", "child": "child", "pipe": "child",
    "socket": "io",
}  # fmt: skip


def doing_in(stack: Stack, line: str) -> Doing:
    """`line` is the source of its innermost frame, the probe's aside."""
    stack = own_stack(stack)
    if (operation := operation_in(stack)) and not pickles_for_a_collective(stack):
        return "backward" if operation == "backward" else "collective"
    if wait := wait_in_library(library_part(stack), None, False):
        return _BY_WAIT.get(wait.kind, "")
    if syntax.waits_for_a_handle(line) and package_of(stack[0].file) != "stdlib":
        return "collective"
    if syntax.collects_garbage(line):
        return "gc"
    in_cuda = has(stack[:1], "cuda/__init__.py") or has(stack[:1], "cuda/streams.py")
    return "sync" if in_cuda or syntax.synchronises(line) else ""


def waiting_in_backward(spell: Spell) -> float:
    """DDP waits for its peers within the pass, in C++. Only being parked tells that from computing gradients."""
    backward = spell.inside.get("backward", 0.0)
    if spell.calls is None:
        return backward
    elsewhere = spell.inside.get("collective", 0.0) + spell.inside.get("thread", 0.0)
    return min(backward, max(spell.calls.get("futex", 0.0) - elsewhere, 0.0))


def waiting_in(pace: Pace, spell: Spell) -> float | None:
    """On a device, the time that it had work queued. NCCL waits by spinning, so the one that idles is the late one."""
    if pace.on_device:
        return spell.queued if spell.gpu_busy is None else spell.gpu_busy
    return spell.inside.get("collective", 0.0) + waiting_in_backward(spell)
