"""What one thread is waiting for, from its stack, its system call and its source line."""

from whyhang.analysis.live.states.gpu_waits import waits_for_gpu
from whyhang.analysis.live.states.tasks import is_in_a_loop, tasks_of, wait_of_loop
from whyhang.knowledge import syntax
from whyhang.knowledge.native_frames import variety_of
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import (
    has,
    library_part,
    name_of,
    operation_in,
    own_frame,
    own_stack,
)
from whyhang.knowledge.waits import wait_in_library, wait_on_files
from whyhang.model import Job, Process, Stack, Syscall, Thread, Wait

_IN_NATIVE_CODE = frozenset({"native", "unknown", "device", "running", "gil"})


def idle_for(thread: Thread, *, spinning: bool = False) -> float | None:
    """For how long a thread has shown no sign of work. The processor time of one that spins is none."""
    activity = thread.activity
    if activity is None:
        return None
    failure_signals = (
        activity.moved_data_ago_s,
        activity.advanced_ago_s,
        None if spinning else activity.computed_ago_s,
    )
    return min([activity.still_for_s, *(ago for ago in failure_signals if ago is not None)])


def wait_of(job: Job, process: Process, thread: Thread) -> Wait:
    wait = _by_python_frames(job, process, thread)
    named, spins = operation_in(thread.stack), wait.kind == "running" and process.uses_gpu
    if process.communicates and named and (wait.kind != "running" or (spins and named != "backward")):
        return Wait("native", "peers", named)
    if wait.kind not in _IN_NATIVE_CODE:
        return wait
    if variety := variety_of(thread.native_stack):
        return Wait("gil") if variety == "gil" else wait._replace(variety=variety)
    if wait.kind == "native" and has(thread.stack, "distributed/rpc/api.py", "rpc_sync"):
        return wait._replace(variety="rpc")
    return wait._replace(variety="torch_future") if has(thread.stack[:1], "torch/futures/__init__.py") else wait


def _by_python_frames(job: Job, process: Process, thread: Thread) -> Wait:
    stack, call = own_stack(thread.stack), thread.syscall
    line = job.source(stack[0]).text if stack and package_of(stack[0].file) is None else ""
    if is_in_a_loop(thread, line) and (call or not thread.computes or tasks_of(process, thread)):
        return wait_of_loop(process, thread)
    if thread.keys:
        return Wait("store", target=", ".join(thread.keys))
    if waits_for_gpu(job, process, thread):
        return Wait("device")
    if call is None and thread.computes:
        return Wait("running")
    if _starved_of_the_gil(process, thread):
        return Wait("gil")
    endless = call is not None and not call.timed
    if wait := wait_in_library(library_part(stack), call, thread.wants is not None):
        return wait._replace(endless=False) if thread.has_deadline else wait
    if thread.wants and (call is None or call.kind == "futex"):
        return Wait("lock", target=thread.wants.name, endless=endless)
    stores = syntax.reads_a_store(line) or has(stack[:1], "elastic/utils/store.py")
    if call is None:
        return Wait("store" if stores else "poll" if syntax.calls(line, "sleep") else "unknown")
    if call.kind == "futex":
        if thread.native and not thread.main:
            return Wait("native", endless=endless and call.private)
        if has(stack[:1], "futures/thread.py", "_worker"):
            return Wait("signal", "pool_task", endless=endless)
        return Wait("signal", "queue_item") if ".get()" in line and call.private else Wait("native")
    if call.kind in ("child", "file_lock"):
        return Wait(call.kind, target="".join(call.files[:1]), endless=endless)
    if stores:
        return Wait("store")
    return wait_on_files(stack, call, syntax.prompts(line)) or _pause(job, stack, call, line)


def _pause(job: Job, stack: Stack, call: Syscall, line: str) -> Wait:
    if call.kind not in ("sleep", "poll"):
        return Wait("native")
    loops = [block for block in job.source(own_frame(stack)).blocks if block.kind in ("loop", "except")]
    if any(syntax.polls_a_file(block.text) for block in loops):
        return Wait("poll", "file")
    if loops and loops[0].kind == "except":
        return Wait("poll", "retry")
    sleeps = call.kind == "sleep" or syntax.calls(line, "sleep") or any(name_of(f) == "sleep" for f in stack[:1])
    return Wait("poll", "" if loops or not sleeps else "sleep")


def _starved_of_the_gil(process: Process, thread: Thread) -> bool:
    """It asks every 5 ms, so on a busy machine it is as often found awake as in its timed wait."""
    activity, call = thread.activity, thread.syscall
    if call and not (call.kind == "futex" and call.timed):
        return False
    asks_often = activity is not None and activity.wakeups > 20 * activity.window_s and not thread.computes
    return asks_often and any(other.holds_gil and other is not thread for other in process.threads)
