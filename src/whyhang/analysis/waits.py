"""What one thread is waiting for, from its stack, its system call and its source line."""

import functools
import re
from typing import NamedTuple

from whyhang.analysis.devices import is_computing, is_idle, is_spinning
from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Kind
from whyhang.analysis.stacks import copies_between_gpus, has, library_part, name_of, own_frame, own_stack
from whyhang.model.code import Stack
from whyhang.model.process import Process, Syscall, Thread

SETTLED_S = 1.0
"""A thread that has stood still for this long was seen in the same wait at least twice."""
_SYNCHRONISES = re.compile(r"\.(item|cpu|tolist|numpy|synchronize|cuda|nonzero|backward|step)\(")
_POLLS_A_FILE = re.compile(r"exists|is_?file|is_?dir|listdir|glob|O_EXCL|flock|lockf|[Ll]ock|mkdir")
_READS_A_STORE = re.compile(r"store\w*\.(get|wait)\(|\.get\((f?[\"']|\w*key)[^,]*\)\S*$|\.wait\(\[", re.I)
"""On a line that blocks in native code, with no Python frame below it."""
_SIGNALS = (
    ("queue.py", "get", "an item from a queue"),
    ("queue.py", "put", "room in a queue"),
    ("queue.py", "join", "a queue's tasks to be marked done"),
    ("futures/_base.py", "", "a future"),
    ("multiprocessing/pool.py", "", "a process pool"),
    ("threading.py", "_wait", "the other threads at a barrier"),
    ("threading.py", "acquire", "a semaphore"),
)


class Wait(NamedTuple):
    kind: Kind
    what: str = ""
    endless: bool = False
    """No time-out will end it."""


def idle_for(thread: Thread, *, spinning: bool = False) -> float | None:
    """For how long a thread has shown no sign of work. The processor time of one that spins is none."""
    activity = thread.activity
    if activity is None:
        return None
    signs = (activity.moved_data_ago_s, activity.advanced_ago_s, None if spinning else activity.computed_ago_s)
    return min([activity.still_for_s, *(ago for ago in signs if ago is not None)])


def computes(thread: Thread) -> bool:
    return thread.activity is not None and thread.activity.computed_ago_s == 0


def wait_of(job: Job, process: Process, thread: Thread) -> Wait:
    stack, call = own_stack(thread.stack), thread.syscall
    line = job.source(stack[0]).text if stack and stack[0].package is None else ""
    if _waits_on_device(job, process, thread):
        return Wait("device", "its GPU")
    if call is None and computes(thread):
        return Wait("running")
    if call and call.kind == "futex" and call.timed and _starved_of_the_gil(process, thread):
        return Wait("gil", "the GIL")
    endless = call is not None and not call.timed
    if wait := _wait_in_library(library_part(stack), call, endless):
        return wait
    if thread.wants and (call is None or call.kind == "futex"):
        return Wait("lock", f"the lock `{thread.wants.name}`", endless)
    if call is None:
        return Wait("poll", "something that it polls") if "sleep(" in line else Wait("unknown")
    if call.kind == "futex":
        if has(stack[:1], "futures/thread.py", "_worker"):
            return Wait("signal", "a task for its pool", endless)
        if re.search(r"\.get\(\)", line) and call.private:
            return Wait("signal", "an item from a queue")
        return Wait("native", "something in native code")
    return _wait_in_kernel(job, stack, call, line)


def _waits_on_device(job: Job, process: Process, thread: Thread) -> bool:
    if not process.uses_gpu or not thread.stack or (thread.syscall and thread.syscall.kind not in ("futex", "other")):
        return False
    stack = own_stack(thread.stack)
    if not stack or stack[0].package == "stdlib" or thread.wants or is_computing(job, process):
        return False
    if process.gpu_worked_ago_s == 0 or (thread.activity and thread.activity.still_for_s < SETTLED_S):
        return False
    line = job.source(own_frame(stack)).text
    in_cuda = copies_between_gpus(stack) or has(stack, "cuda/__init__.py")
    return in_cuda or (bool(_SYNCHRONISES.search(line)) and not is_idle(job, process)) or is_spinning(job, process)


def _starved_of_the_gil(process: Process, thread: Thread) -> bool:
    activity = thread.activity
    asks_often = activity is not None and activity.wakeups > 20 * activity.window_s and not computes(thread)
    return asks_often and any(other.holds_gil and other is not thread for other in process.threads)


@functools.lru_cache(maxsize=4096)
def _wait_in_library(inside: Stack, call: Syscall | None, endless: bool) -> Wait | None:
    if not inside:
        return None
    if has(inside, "data/dataloader.py", "_try_get_data", "_get_data", "_try_get_batch", "_get_batch"):
        return Wait("loader", "a batch from its loader workers", True)  # Its 5 s time-out only checks on them.
    if has(inside[:3], "threading.py", "_shutdown") and not has(inside, "threading.py", "join"):
        return Wait("shutdown", "its non-daemon threads to end", True)
    if has(inside[:2], "threading.py", "join"):
        return Wait("join", "a thread to end", endless)
    if has(inside[:1], "threading.py", "wait"):
        signals = (words for file, name, words in _SIGNALS if has(inside, file, *filter(None, [name])))
        return Wait("signal", next(signals, "an event or condition"), endless)
    if has(inside[:1], "multiprocessing/synchronize.py") or (
        has(inside[:1], "multiprocessing/queues.py") and call is not None and call.kind == "futex"
    ):
        return Wait("signal", "a lock, event or queue shared between processes")
    if has(inside, "multiprocessing/process.py", "join") or has(inside, "multiprocessing/spawn.py", "join"):
        return Wait("child", "a child process to end", endless and call is not None and call.kind == "child")
    if any(frame.package == "filelock" for frame in inside):
        return Wait("poll", "a lock file")
    return None


def _wait_in_kernel(job: Job, stack: Stack, call: Syscall, line: str) -> Wait:
    endless = not call.timed
    if call.kind == "child":
        return Wait("child", "a child process to end", endless)
    if call.kind == "file_lock":
        return Wait("file_lock", f"the file lock on {call.files[0]}" if call.files else "a file lock", endless)
    if (_READS_A_STORE.search(line) and "sleep(" not in line) or has(stack[:1], "elastic/utils/store.py"):
        return Wait("store", "a key in the distributed store")
    prompting = has(stack, "pdb.py") or has(stack, "getpass.py") or bool(re.search(r"\binput\(|stdin\.read", line))
    prompt = "a debugger's prompt" if has(stack, "pdb.py") else "a prompt"
    files = call.files
    if call.kind != "write" and any(file.startswith(("/dev/pts/", "/dev/tty")) for file in files):
        return Wait("prompt", f"a person to answer {prompt} on {files[0]}")
    if any(file.startswith("pipe:") for file in files) and not has(stack, "asyncio/base_events.py"):
        need = "someone to read a full pipe" if call.kind == "write" else "data from a pipe"
        if has(stack, "multiprocessing/queues.py"):
            need = f"{'someone to read' if call.kind == 'write' else 'an item from'} a multiprocessing queue (a pipe)"
        return Wait("pipe", f"an answer to {prompt} (stdin is a pipe)" if prompting else need, endless)
    if has(stack[:2], "asyncio/base_events.py"):
        return Wait("socket", "something that its asyncio tasks await")
    if any(file.startswith("socket:") for file in files) or call.kind in ("accept", "connect"):
        needs = {"write": "room in a socket", "accept": "a connection to its socket", "connect": "a socket to connect"}
        return Wait("socket", needs.get(call.kind, "data from a socket"))
    if call.kind == "open":
        return Wait(
            "disk", f"{files[0] if files else 'a file'} to open (a named pipe, or a mount that does not answer)"
        )
    if call.kind in ("disk", "read", "write"):
        return Wait("disk", f"I/O on {files[0]}" if files else "a disk or mount")
    if call.kind in ("sleep", "poll"):
        loops = [block.text for block in job.source(own_frame(stack)).blocks if block.kind in ("loop", "except")]
        if any(_POLLS_A_FILE.search(text) or "FileExistsError" in text or "BlockingIOError" in text for text in loops):
            return Wait("poll", "a file or lock file that it polls")
        if loops and loops[0].lstrip().startswith("except"):
            return Wait("poll", "a retry to succeed")
        sleeps = call.kind == "sleep" or "sleep" in line or any(name_of(frame) == "sleep" for frame in stack[:1])
        return Wait("poll", "something that it polls" if loops or not sleeps else "a sleep to end")
    return Wait("native", "something in native code")
