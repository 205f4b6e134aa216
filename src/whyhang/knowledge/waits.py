"""The frame or the system call that a thread is blocked in, as a kind of wait."""

import functools
from typing import NamedTuple

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has
from whyhang.model import Stack, Syscall, Wait


class _Row(NamedTuple):
    wait: Wait
    """`endless` says that it cannot time out into more work, whatever the system call looks like."""
    file: str
    functions: str = ""
    depth: int | None = None
    """The frame is among this many innermost ones."""
    inside: str = ""
    """A file, and perhaps a function of it, that is further out on the stack."""
    unless_seen: bool = False
    """The system call or the lock says more, where one was seen."""


# The first row that fits counts. Frames are those of CPython 3.6 to 3.14, and of torch 1.3 to 2.14.
_FRAMES = (
    # The loader's 5 s time-out only checks on its workers.
    _Row(Wait("loader", endless=True), "data/dataloader.py", "_try_get_data _get_data _try_get_batch _get_batch"),
    # Ray 2.61.
    _Row(Wait("actor"), "ray/_private/worker.py", "get wait get_objects", 1),
    _Row(Wait("idle_actor"), "ray/_private/worker.py", "main_loop", 1),
    _Row(Wait("join", "process_queue_reader"), "threading.py", "join", 2, "multiprocessing/queues.py"),
    _Row(Wait("join"), "threading.py", "join", 2),
    _Row(Wait("shutdown", endless=True), "threading.py", "_shutdown", 3),
    _Row(Wait("signal", "queue_item"), "threading.py", "wait", 1, "queue.py get"),
    _Row(Wait("signal", "queue_room"), "threading.py", "wait", 1, "queue.py put"),
    _Row(Wait("signal", "queue_tasks"), "threading.py", "wait", 1, "queue.py join"),
    _Row(Wait("signal", "future"), "threading.py", "wait", 1, "futures/_base.py"),
    _Row(Wait("signal", "process_pool"), "threading.py", "wait", 1, "multiprocessing/pool.py"),
    _Row(Wait("signal", "barrier"), "threading.py", "wait", 1, "threading.py _wait"),
    _Row(Wait("signal", "semaphore"), "threading.py", "wait", 1, "threading.py acquire"),
    _Row(Wait("signal"), "threading.py", "wait", 1),
    _Row(Wait("signal", "shared"), "multiprocessing/synchronize.py", depth=1),
    _Row(Wait("child"), "multiprocessing/process.py", "join"),
    _Row(Wait("child"), "multiprocessing/spawn.py", "join"),
    _Row(Wait("poll", "extension_lock"), "file_baton.py", depth=2),
    _Row(Wait("pipe", "child_output"), "subprocess.py", depth=2, unless_seen=True),
    _Row(Wait("socket"), "socket.py", depth=2, unless_seen=True),
    _Row(Wait("socket"), "ssl.py", depth=2, unless_seen=True),
    _Row(Wait("lock", "logging"), "logging/__init__.py", "acquire", 1, unless_seen=True),
)
_AWAITS = (
    _Row(Wait("poll"), "asyncio/tasks.py", "sleep __sleep0"),
    _Row(Wait("awaits", "async_item"), "asyncio/queues.py", "get"),
    _Row(Wait("awaits", "queue_room"), "asyncio/queues.py", "put"),
    _Row(Wait("awaits", "queue_tasks"), "asyncio/queues.py", "join"),
    _Row(Wait("awaits", "async_lock"), "asyncio/locks.py", "acquire"),
    _Row(Wait("awaits", "async_event"), "asyncio/locks.py"),
    _Row(Wait("child"), "asyncio/subprocess.py"),
    _Row(Wait("socket"), "asyncio/streams.py"),
    _Row(Wait("socket"), "asyncio/selector_events.py"),
    _Row(Wait("socket", "accept"), "asyncio/base_events.py", "serve_forever"),
)
_CLIENTS = frozenset({"aiohttp", "httpcore", "websockets", "zmq", "grpc"})
_SOCKETS = {"write": "socket_room", "accept": "accept", "connect": "connect"}


@functools.lru_cache(maxsize=4096)
def wait_in_library(inside: Stack, call: Syscall | None, wants_a_lock: bool) -> Wait | None:
    """`inside` is the part of a stack below the user's code."""
    for row in _FRAMES:
        fits = has(inside[: row.depth], row.file, *row.functions.split())
        if fits and (not row.inside or has(inside, *row.inside.split())):
            if row.unless_seen and (call or wants_a_lock):
                return None
            asleep = call is not None and call.kind == ("child" if row.wait.kind == "child" else call.kind)
            untimed = asleep and not (call and call.timed) and row.wait.variety != "shared"
            return row.wait._replace(endless=row.wait.endless or untimed)
    if call and call.kind == "futex" and has(inside[:1], "multiprocessing/queues.py"):
        return Wait("signal", "shared")
    return Wait("poll", "lock_file") if any(package_of(frame.file) == "filelock" for frame in inside) else None


def wait_of_a_task(inside: Stack) -> Wait | None:
    """`inside` is the part of its stack below the user's code."""
    if any(package_of(frame.file) in _CLIENTS for frame in inside):
        return Wait("socket")
    return next((row.wait for row in _AWAITS if has(inside, row.file, *row.functions.split())), None)


def wait_on_files(stack: Stack, call: Syscall, prompting: bool) -> Wait | None:
    """`prompting`: its line reads from standard input."""
    files, writes, debugs = call.files, call.kind == "write", has(stack, "pdb.py")
    path = files[0] if files else ""
    if not writes and any(file.startswith(("/dev/pts/", "/dev/tty")) for file in files):
        return Wait("prompt", "debugger" if debugs else "", path)
    if call.zeromq:
        return Wait("socket", "zeromq")
    if any(file.startswith("pipe:") for file in files):
        variety = "full_pipe" if writes else ""
        if debugs or prompting or has(stack, "getpass.py"):
            variety = "piped_debugger" if debugs else "piped_prompt"
        elif has(stack, "multiprocessing/queues.py"):
            variety = "process_queue_reader" if writes else "process_queue_item"
        return Wait("pipe", variety, endless=not call.timed)
    if has(stack, "socketserver.py", "serve_forever") and has(stack[:1], "selectors.py"):
        return Wait("socket", "accept")
    if any(file.startswith("socket:") for file in files) or call.kind in ("accept", "connect"):
        return Wait("socket", _SOCKETS.get(call.kind, ""))
    if call.kind in ("open", "disk", "read", "write"):
        return Wait("disk", "open" if call.kind == "open" else "", path)
    return None
