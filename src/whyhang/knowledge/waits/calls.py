"""Waits of the clients and servers of gRPC and of torch's RPC. Frames are those of grpcio 1.86 and torch 2.13.

Many of these end in an event or a condition, so they are tried before the rows of `threads.py`.
"""

from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

_RPC_API = "distributed/rpc/api.py"

SERVER_END = WaitType(
    name="server_end",
    kind=Kind.SOCKET,
    frames=(FramePattern("grpc/_server.py", ("wait_for_termination", "_serve")),),
    task_frames=(
        FramePattern("grpc/aio/_server.py", ("wait_for_termination",)),
        FramePattern("uvicorn/server.py", ("main_loop",)),  # uvicorn 0.58
        FramePattern("aiohttp/web.py", ("_run_app",)),  # aiohttp 3.14
    ),
    endless=False,
    flags=(WaitFlag.LISTENS, WaitFlag.VAGUE),
    awaited="a request to its server",
)
GRPC_CALL = WaitType(
    name="grpc_call",
    kind=Kind.SOCKET,
    frames=(FramePattern("grpc/_channel.py", ("_blocking", "_next", "result", "exception", "initial_metadata")),),
    task_packages=("grpc",),
    endless=False,
    # Its server is not found behind a proxy, and then any work in the job may be for this call.
    flags=(WaitFlag.VAGUE,),
    awaited="the answer to a gRPC call",
    remedy="See whether the server is alive, and give the call a deadline (`timeout=`).",
)

RPC_WORKERS = WaitType(
    name="rpc_workers",
    kind=Kind.RPC,
    frames=(FramePattern(_RPC_API, ("_all_gather",)),),
    endless=False,
    flags=(WaitFlag.LISTENS,),
    awaited="the other RPC workers to get there too",
    remedy="Have every worker make this call, also after an error. All must call `rpc.shutdown()`, the servers too.",
)
RPC_SHUTDOWN = WaitType(
    name="rpc_shutdown",
    kind=Kind.RPC,
    frames=(FramePattern(_RPC_API, ("shutdown",)),),
    endless=False,
    flags=(WaitFlag.LISTENS,),
    awaited="the RPCs that are under way to end",
)
RPC_CALL = WaitType(
    name="rpc",
    kind=Kind.RPC,
    is_general=True,
    # Distributed autograd, TorchScript and torch's own operators run on a worker with no Python frame to follow.
    flags=(WaitFlag.SERVED_ELSEWHERE, WaitFlag.VAGUE),
    cause="blocked_io",
    sampled_as="io",
    awaited="the answer to an RPC",
    remedy=(
        "If the function is marked `async_execution`, find what should complete the future that it returned. If it has "
        "yet to start, the callee's `num_worker_threads` may all be taken."
    ),
)
RPC_FUTURE = WaitType(
    name="rpc_future",
    kind=Kind.RPC,
    flags=(WaitFlag.WOKEN_BY_OTHERS,),
    awaited="a future of torch's",
)
