"""Which row fits a stack or a system call."""

import functools

from whyhang.knowledge.native_frames import NativeStack, matches
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has
from whyhang.knowledge.torch_frames import is_in_torch_future
from whyhang.knowledge.waits import calls, native, outside, threads
from whyhang.knowledge.waits.table import WAIT_TYPES, make_wait
from whyhang.model import Stack, Syscall, Thread
from whyhang.model.waits import FramePattern, Kind, Wait, WaitType

_TERMINALS = ("/dev/pts/", "/dev/tty")
_SOCKET_WAITS = {"write": outside.SOCKET_ROOM, "accept": outside.ACCEPT, "connect": outside.CONNECT}
"""The row of a wait on a socket, by its system call."""


@functools.lru_cache(maxsize=4096)
def wait_in_library(inside: Stack, call: Syscall | None, wants_a_lock: bool) -> Wait | None:
    """Return the wait that a thread's frames show. `inside` is the part of its stack below the user's code."""
    for row in WAIT_TYPES:
        if not any(_fits(inside, pattern) for pattern in row.frames):
            continue
        if row.frames_are_a_fallback and (call or wants_a_lock):
            return None
        return make_wait(row, endless=_is_endless(row, call))
    if call and call.kind == "futex" and has(inside[:1], "multiprocessing/queues.py"):
        return make_wait(threads.SHARED_SIGNAL)
    packages = {package_of(frame.file) for frame in inside}
    for row in WAIT_TYPES:
        if not packages.isdisjoint(row.packages):
            return make_wait(row)
    return None


def _is_endless(row: WaitType, call: Syscall | None) -> bool:
    """Whether a wait that a row's frames show cannot time out. Only such a wait can be part of a proof."""
    if row.endless is not None:
        return row.endless
    if call is None or call.timed:
        return False
    if row.kind is Kind.NATIVE:  # Native threads, which are on no stack, may end it.
        return False
    return row.kind is not Kind.CHILD or call.kind == "child"


@functools.lru_cache(maxsize=4096)
def type_of_task_wait(inside: Stack) -> WaitType | None:
    """Return the row that a task's frames show. `inside` is the part of its stack below the user's code."""
    if any(_fits(inside, pattern) for pattern in calls.SERVER_END.task_frames):
        return calls.SERVER_END  # Its packages have clients too.
    packages = {package_of(frame.file) for frame in inside}
    for row in WAIT_TYPES:
        if not packages.isdisjoint(row.task_packages):
            return row
    for row in WAIT_TYPES:
        if any(_fits(inside, pattern) for pattern in row.task_frames):
            return row
    return None


def _fits(stack: Stack, pattern: FramePattern) -> bool:
    if not has(stack[: pattern.depth], pattern.file, *pattern.functions):
        return False
    return pattern.inside is None or _fits(stack, pattern.inside)


def type_of_native_wait(stack: NativeStack) -> WaitType | None:
    """Return the row that a thread's native frames show."""
    if not stack:
        return None
    for row in WAIT_TYPES:
        if row.native_frames and matches(stack, row.native_frames):
            return row
    return None


def refine_native_wait(wait: Wait, thread: Thread) -> Wait:
    """Return the wait of a thread in native code, with the variety that its native or Python frames show."""
    row = type_of_native_wait(thread.native_stack)
    if row is None:
        if not is_in_torch_future(thread.stack):
            return wait
        row = native.TORCH_FUTURE
    if row.kind is not Kind.NATIVE:  # The frames show another kind of wait altogether.
        return make_wait(row)
    return Wait(general=wait.general, type=row, target=wait.target, endless=wait.endless)


def wait_on_files(stack: Stack, call: Syscall, prompting: bool) -> Wait | None:
    """Return the wait of a system call on files. `prompting` says that the thread's line reads standard input."""
    path = call.files[0] if call.files else ""
    if call.kind != "write" and _waits_on(call, _TERMINALS):
        return make_wait(outside.DEBUGGER if _in_debugger(stack) else outside.PROMPT, target=path)
    if call.zeromq:
        return make_wait(outside.ZEROMQ)
    if _waits_on(call, "pipe:"):
        return make_wait(_type_of_pipe_wait(stack, call, prompting), endless=not call.timed)
    if has(stack, "socketserver.py", "serve_forever") and has(stack[:1], "selectors.py"):
        return make_wait(outside.ACCEPT)
    if _waits_on(call, "socket:") or call.kind in ("accept", "connect"):
        return make_wait(_SOCKET_WAITS.get(call.kind, outside.SOCKET))
    if call.kind == "open":
        return make_wait(outside.OPEN, target=path)
    if call.kind in ("disk", "read", "write"):
        return make_wait(outside.DISK, target=path)
    return None


def _type_of_pipe_wait(stack: Stack, call: Syscall, prompting: bool) -> WaitType:
    writes = call.kind == "write"
    if _in_debugger(stack):
        return outside.PIPED_DEBUGGER
    if prompting or has(stack, "getpass.py"):
        return outside.PIPED_PROMPT
    if has(stack, "multiprocessing/queues.py"):
        return outside.PROCESS_QUEUE_READER if writes else outside.PROCESS_QUEUE_ITEM
    return outside.FULL_PIPE if writes else outside.PIPE


def _waits_on(call: Syscall, prefixes: str | tuple[str, ...]) -> bool:
    return any(file.startswith(prefixes) for file in call.files)


def _in_debugger(stack: Stack) -> bool:
    return has(stack, "pdb.py")
