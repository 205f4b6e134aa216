"""Threads that do housekeeping: monitors, heartbeats and uploaders of metrics, told by their timers and their loops."""

from whyhang.knowledge.stacks import own_code, runs_a_task
from whyhang.knowledge.syntax import has_no_end_in_sight, loops_at
from whyhang.model import Job, Process, Stack, Syscall, Thread


def is_routine(job: Job, process: Process, thread: Thread) -> bool:
    """Whether a thread only wakes on a timer to go round an endless loop, or listens to its own process.

    That says nothing of how much the thread does, or of who waits for it.
    """
    process_trains = process.rank is not None or bool(process.step)
    if thread.activity is None or (process_trains and thread is process.trainer) or runs_a_task(thread.stack):
        return False
    if any(task.loop == thread.ident and own_code(task.stack) for task in process.tasks):
        return False  # Each task is judged for itself.
    if not thread.activity.paced:
        return _listens_to_its_own_process(process, thread)
    lacks_stack = process.python and not thread.native and not thread.stack
    lacks_source = not all(job.source(frame).text for frame in own_code(thread.stack))
    if lacks_stack or lacks_source:
        return False
    return loops_without_end(job, thread.stack, is_aside=bool(thread.daemon) or not process_trains)


def loops_without_end(job: Job, stack: Stack, *, is_aside: bool) -> bool:
    """Whether the user's frames are in a loop, and in none with an end in sight. True if there are no such frames.

    `is_aside` says that the thread is a daemon, or belongs to a process that does not train.
    """
    frames = own_code(stack)
    in_a_loop = False
    for frame in frames:
        source = job.source(frame)
        breaks = [block for block in (*source.bypasses, *source.later_breaks) if block.breaks]
        for loop in loops_at(source):
            if not has_no_end_in_sight(loop, breaks, is_aside):
                return False
            in_a_loop = True
    return in_a_loop or not frames


def waits_only_on_own_sockets(process: Process, call: Syscall) -> bool:
    """Whether every file that a system call waits on is a socket whose other end is in the same process."""
    peers = {file.name: file.peer for file in process.files}
    return all(peers.get(name) in peers for name in call.files)


def _listens_to_its_own_process(process: Process, thread: Thread) -> bool:
    """Whether a side thread reads only what its own process writes. Any work in that is the writing thread's."""
    call = thread.syscall
    if thread.main or call is None or call.kind not in ("read", "poll"):
        return False
    return bool(call.files) and waits_only_on_own_sockets(process, call)
