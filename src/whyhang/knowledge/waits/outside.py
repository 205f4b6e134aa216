"""Waits for something outside the process: a child, a pipe, a socket, a store, a file or a person."""

from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

CHILD = WaitType(
    name="child",
    kind=Kind.CHILD,
    is_general=True,
    frames=(FramePattern("multiprocessing/process.py", ("join",)), FramePattern("multiprocessing/spawn.py", ("join",))),
    task_frames=(FramePattern("asyncio/subprocess.py"),),
    flags=(WaitFlag.USUAL_IN_A_LAUNCHER,),
    sampled_as="child",
)
EXTENSION_LOCK = WaitType(
    name="extension_lock",
    kind=Kind.POLL,
    frames=(FramePattern("file_baton.py", depth=2),),
    cause="blocked_io",
)

PIPE = WaitType(
    name="pipe",
    kind=Kind.PIPE,
    is_general=True,
    flags=(WaitFlag.SHOWN_BY_A_STACK, WaitFlag.WOKEN_BY_OTHERS, WaitFlag.MAY_NEED_A_CHILD),
    cause="blocked_io",
    sampled_as="child",
)
CHILD_OUTPUT = WaitType(
    name="child_output",
    kind=Kind.PIPE,
    frames=(FramePattern("subprocess.py", depth=2),),
    frames_are_a_fallback=True,
)
FULL_PIPE = WaitType(
    name="full_pipe",
    kind=Kind.PIPE,
)
PIPED_PROMPT = WaitType(
    name="piped_prompt",
    kind=Kind.PIPE,
)
PIPED_DEBUGGER = WaitType(
    name="piped_debugger",
    kind=Kind.PIPE,
)
PROCESS_QUEUE_READER = WaitType(
    name="process_queue_reader",
    kind=Kind.PIPE,
)
PROCESS_QUEUE_ITEM = WaitType(
    name="process_queue_item",
    kind=Kind.PIPE,
)

SOCKET = WaitType(
    name="socket",
    kind=Kind.SOCKET,
    is_general=True,
    frames=(FramePattern("socket.py", depth=2), FramePattern("ssl.py", depth=2)),
    frames_are_a_fallback=True,
    task_frames=(FramePattern("asyncio/streams.py"), FramePattern("asyncio/selector_events.py")),
    task_packages=("aiohttp", "httpcore", "websockets", "zmq", "grpc"),
    flags=(WaitFlag.SHOWN_BY_A_STACK, WaitFlag.SERVED_ELSEWHERE),
    cause="blocked_io",
    sampled_as="io",
)
ACCEPT = WaitType(
    name="accept",
    kind=Kind.SOCKET,
    task_frames=(FramePattern("asyncio/base_events.py", ("serve_forever",)),),
)
CONNECT = WaitType(
    name="connect",
    kind=Kind.SOCKET,
)
SOCKET_ROOM = WaitType(
    name="socket_room",
    kind=Kind.SOCKET,
)
ZEROMQ = WaitType(
    name="zeromq",
    kind=Kind.SOCKET,
)

STORE = WaitType(
    name="store",
    kind=Kind.STORE,
    is_general=True,
    flags=(WaitFlag.WEAK_ROOT_CAUSE, WaitFlag.BUSY_WHILE_WAITING),  # It polls the store.
)

DISK = WaitType(
    name="disk",
    kind=Kind.DISK,
    is_general=True,
    cause="blocked_io",
)
OPEN = WaitType(
    name="open",
    kind=Kind.DISK,
)

PROMPT = WaitType(
    name="prompt",
    kind=Kind.PROMPT,
    is_general=True,
    cause="blocked_io",
)
DEBUGGER = WaitType(
    name="debugger",
    kind=Kind.PROMPT,
)
NOTEBOOK = WaitType(
    name="notebook",
    kind=Kind.PROMPT,
    flags=(WaitFlag.RESTS_BY_DESIGN,),
)
