"""What a thread shows of its part in a call to a server. From torch 2.13's RPC, and grpcio 1.86.

Stacks have their innermost frame first: `stack[:1]` is where the thread is, and `stack[-1:]` is where it began.
"""

import re

from whyhang.knowledge.heads import calls_in, without_strings
from whyhang.knowledge.stacks import handles_a_request, has, name_of, own_code
from whyhang.knowledge.torch_frames import in_rpc, serves_an_rpc
from whyhang.model import Process, Stack, Thread

RPC_TRANSPORT = "TP_UV_loop"
"""The name of the thread that serves TensorPipe's TCP connections."""
SENDS_A_PART = frozenset({"write", "send", "sendall"})
"""The calls by which a handler sends a part of its answer: to a file or a response, through ASGI, or on a socket."""
SENDS_A_MESSAGE = frozenset({"send_text", "send_str", "send_bytes", "send_json"})
"""Those of a WebSocket, in Starlette and in aiohttp 3.14."""
_GRPC_THREADS = ("grpc_global_tim", "event_engine", "(_poll_wrapper)")
_SERVING_FUNCTIONS = (
    ("socketserver.py", "serve_forever"),
    ("uvicorn/server.py", "run"),  # uvicorn 0.58
    ("uvicorn/supervisors/multiprocess.py", "run"),
    ("uvicorn/supervisors/basereload.py", "run"),
    ("aiohttp/web.py", "run_app"),  # aiohttp 3.14
)
_BLOCKING_RPC_METHODS = frozenset({"to_here", "local_value", "backward"})
"""Those of an RRef and of distributed autograd. They are native, and so leave no frame."""
_STARTS_AN_RPC = frozenset({"rpc_async", "remote"})


def is_a_handler(stack: Stack) -> bool:
    """Whether a server of any kind has called the user's code on this stack."""
    return bool(own_code(stack)) and (handles_a_request(stack) or serves_an_rpc(stack))


def runs_a_server(stack: Stack) -> bool:
    """Whether a stack is in the function by which a library serves, or keeps the processes that do running."""
    return any(has(stack, file, function) for file, function in _SERVING_FUNCTIONS)


def serves_only_metrics(thread: Thread) -> bool:
    """Whether a thread is the one that `start_http_server` of prometheus_client 0.27 starts."""
    return has(thread.origin, "prometheus_client/exposition.py")


def is_rpc_transport(thread: Thread) -> bool:
    """Whether a thread is the native one that every worker of torch's RPC has."""
    return thread.name == RPC_TRANSPORT


def uses_rpc(process: Process) -> bool:
    """Whether a process is a worker of torch's RPC, by its native threads or by its stacks."""
    return any(is_rpc_transport(thread) or in_rpc(thread.stack) for thread in process.threads)


def in_rpc_call(stack: Stack) -> bool:
    """Whether the innermost frame is one of torch's that waits for another worker."""
    return any("torch/distributed/rpc/" in frame.file or "torch/distributed/nn/" in frame.file for frame in stack[:1])


def waits_for_an_rpc(line: str) -> bool:
    """Whether a line that blocks, with no frame below it in a process that uses RPC, can only wait for a worker."""
    return not (_BLOCKING_RPC_METHODS | _STARTS_AN_RPC).isdisjoint(calls_in(line))


def waits_for_a_future(line: str) -> bool:
    """Whether a line may wait for a native future, which an RPC gives and a collective too."""
    return "wait" in calls_in(line)


def names_the_handler(line: str, handler: Stack) -> bool:
    """Whether a caller's line has the name of the function with which a handler's stack begins."""
    return name_of(own_code(handler)[-1]) in re.findall(r"\w+", without_strings(line))


def serves_grpc(stack: Stack) -> bool:
    """Whether any frame is in gRPC's server, the plain one or that for asyncio."""
    return has(stack, "grpc/_server.py") or has(stack, "aio/server.pyx.pxi")


def has_grpc_threads(process: Process) -> bool:
    """Whether a process has the threads of gRPC's core, or the one that polls for `grpc.aio`."""
    return any(name in (thread.name or "") for thread in process.threads for name in _GRPC_THREADS)


def awaits_its_client(stack: Stack) -> bool:
    """Whether a handler waits for its client to send or to hang up, as on a WebSocket. From uvicorn 0.58."""
    return has(stack, "_impl.py", "receive", "asgi_receive") or has(stack, "aiohttp/web_ws.py", "receive")
