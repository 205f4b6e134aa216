"""Whether a host waits for its GPU. It spins while it does, so it looks like one that computes.

A GPU that spins shows that a kernel waits, not that its host does: the host may have posted a receive and gone on to
other work. So the thread itself has to show the wait, by its native frames or else by its line.
"""

from whyhang.knowledge import syntax
from whyhang.knowledge.devices import is_computing, is_idle, is_spinning
from whyhang.knowledge.native_frames import is_in_cuda, is_in_host_code
from whyhang.knowledge.python_frames import is_stdlib_frame
from whyhang.knowledge.stacks import copies_between_gpus, own_frame, own_stack
from whyhang.knowledge.torch_frames import in_torch_cuda, is_torch_frame
from whyhang.model import Job, Kind, Process, State, Thread
from whyhang.model.process import SETTLED_S
from whyhang.model.states import TRANSFERS


def waits_for_gpu(job: Job, process: Process, thread: Thread) -> bool:
    """Whether the thread is held up by GPU work that does not advance."""
    if not _may_wait_for_gpu(job, process, thread):
        return False
    if is_in_cuda(thread.native_stack):
        return True
    stack = own_stack(thread.stack)
    if copies_between_gpus(stack) or in_torch_cuda(stack):
        return True
    if syntax.synchronises(job.source(own_frame(stack)).text):
        return not is_idle(job, process)
    if not is_spinning(job, process):
        return False
    # Any operation on a tensor can block, once the queue of launches is full. But no line tells what is a tensor.
    return is_torch_frame(stack[0]) or _has_unfinished_collectives(process)


def may_be_spinning(job: Job, state: State) -> bool:
    """Whether a thread that seems to compute may be waiting for its GPU. Only its native frames can tell."""
    process = state.process
    thread = state.thread
    if process is None or thread is None or state.kind is not Kind.RUNNING or thread.native_stack:
        return False
    return _may_wait_for_gpu(job, process, thread) and not is_idle(job, process)


def _may_wait_for_gpu(job: Job, process: Process, thread: Thread) -> bool:
    """Whether nothing rules out that the thread is held up by GPU work that does not advance."""
    stack = own_stack(thread.stack)
    if not process.uses_gpu or not stack or is_stdlib_frame(stack[0]):
        return False
    if thread.wants or (thread.syscall and thread.syscall.kind not in ("futex", "other")):
        return False
    if is_computing(job, process) or process.gpu_worked_ago_s == 0:
        return False
    if thread.activity and thread.activity.still_for_s < SETTLED_S:
        return False
    return not computes_on_the_host(thread)


def computes_on_the_host(thread: Thread) -> bool:
    """Whether the thread runs, and its native frames show that this is no spinning wait."""
    return thread.computes and thread.syscall is None and is_in_host_code(thread.native_stack)


def _has_unfinished_collectives(process: Process) -> bool:
    """Whether a collective is unfinished. Unlike a receive, one is seldom posted long before its result is needed."""
    return any(pending.call.op not in TRANSFERS for pending in process.pending)
