"""What a Python stack alone says about a thread."""

import functools
import re

from whyhang.knowledge.packages import OF_NOTEBOOKS, package_of, user_frames
from whyhang.model import Frame, Stack, State, Thread

_OPERATION = re.compile(
    r"_?(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|barrier|gather|scatter|reduce|send|recv)"
    r"(?:_(?:object|object_list|into_tensor|tensor|single|base|coalesced|multigpu))?$"
)
_CALL_FILES = ("distributed_c10d.py", "_functional_collectives.py")
_DDP_BROADCASTS = frozenset({
    "_distributed_broadcast_coalesced", "_dist_broadcast_coalesced", "_sync_params_and_buffers",
    "_verify_param_shape_across_processes",
})  # fmt: skip
_HOUSEKEEPERS = frozenset(
    {"tqdm", "wandb", "tensorboard", "tensorboardX", "sentry_sdk", "debugpy", "mlflow", "clearml", *OF_NOTEBOOKS}
)
# The file and function of each, and where it rests. From CPython 3.6 to 3.14, torch 1.3 to 2.14 and Lightning 2.6.
_HELPERS = (
    ("data/_utils/worker.py", "_worker_loop", "multiprocessing/queues.py get"),
    ("data/_utils/pin_memory.py", "_pin_memory_loop", "multiprocessing/queues.py get"),
    ("multiprocessing/queues.py", "_feed", "threading.py wait"),
    ("multiprocessing/resource_sharer.py", "_serve", "socket.py accept"),
    ("launchers/subprocess_script.py", "run", "launchers/subprocess_script.py run"),
)
_HANDLERS = (
    "socketserver.py finish_request", "_impl.py run_asgi", "aiohttp/web_protocol.py _handle_request",
    "grpc/_server.py _call_behavior",
)  # fmt: skip
_COMPLETE_BELOW = 100
"""The probe cuts deeper stacks short."""
_LAUNCHER_FILE = re.compile(
    r"torch/distributed/(?:launch|run|launcher/api)\.py|accelerate/commands/|deepspeed/launcher/|horovod/runner/"
)


def name_of(frame: Frame) -> str:
    """Without the class, which only some sources give."""
    return frame.function.rpartition(".")[2]


@functools.lru_cache(maxsize=4096)
def has(stack: Stack, file: str, *functions: str) -> bool:
    frames = (frame for frame in stack if frame.file.endswith(file) and package_of(frame.file))
    return any(not functions or name_of(frame) in functions for frame in frames)


@functools.lru_cache(maxsize=4096)
def own_stack(stack: Stack) -> Stack:
    """Without the probe's frames, and without those that a forked child inherited from its parent."""
    start = next((i for i, f in enumerate(stack) if has((f,), "multiprocessing/process.py", "_bootstrap")), len(stack))
    return tuple(frame for frame in stack[: start + 1] if package_of(frame.file) != "whyhang")


@functools.lru_cache(maxsize=4096)
def own_code(stack: Stack) -> Stack:
    return user_frames(own_stack(stack))


@functools.lru_cache(maxsize=4096)
def own_frame(stack: Stack) -> Frame | None:
    return next(iter(own_code(stack)), None)


def place_of(stack: Stack) -> Frame | None:
    """In the user's code where there is any."""
    return own_frame(stack) or next(iter(own_stack(stack)), None)


def stack_of(state: State) -> Stack:
    """Where a waiting thread made its call. On a device, the host may have gone on since."""
    recorded = state.position.call.stack if state.position else ()
    return recorded if own_frame(recorded) else with_origin(state.stack or recorded, state.thread)


def with_origin(stack: Stack, thread: Thread | None) -> Stack:
    """A library's thread, such as that of `async_save`, acts for the line that started it."""
    if thread is None or not thread.origin or own_frame(stack):
        return stack
    return (*(frame for frame in stack if package_of(frame.file) != "stdlib"), *thread.origin)


@functools.lru_cache(maxsize=4096)
def function_at(stack: Stack) -> str:
    """The user's innermost function that has a name, unlike a comprehension."""
    names = [name_of(frame) for frame in own_code(stack) or own_stack(stack)[:1]]
    return next((name for name in names if not name.startswith("<")), "<module>")


def library_part(stack: Stack) -> Stack:
    """The frames below the user's innermost one."""
    stack = own_stack(stack)
    frame = own_frame(stack)
    return stack[: stack.index(frame)] if frame else stack


@functools.lru_cache(maxsize=4096)
def operation_in(stack: Stack) -> str | None:
    """The collective, transfer or rendezvous that a stack is inside. "backward" may or may not hold one."""
    inside = [frame for frame in library_part(stack) if package_of(frame.file) == "torch"]
    names = [name_of(frame) for frame in inside if "distributed" in frame.file or "parallel" in frame.file]
    if "init_process_group" in names:
        return "init_process_group"
    if {"new_group", "_new_process_group_helper"} & set(names):
        return "new_group"
    for frame in inside:
        match = _OPERATION.match(name_of(frame).removeprefix("monitored_"))
        if match and frame.file.endswith(_CALL_FILES):
            return match[1]
    if has(tuple(inside), "_functional_collectives.py", "wait_tensor"):
        return "wait"
    if _DDP_BROADCASTS & set(names):
        return "broadcast"
    if in_backward(library_part(stack)):
        return "backward"
    is_ddp = bool(inside) and inside[0].file.endswith("parallel/distributed.py") and inside[0] == own_stack(stack)[0]
    return "broadcast" if is_ddp and name_of(inside[0]) in ("forward", "_pre_forward") else None


def in_backward(stack: Stack) -> bool:
    return has(stack, "autograd/__init__.py", "backward", "grad")


def pickles_for_a_collective(stack: Stack) -> bool:
    return has(stack, "distributed_c10d.py", "_object_to_tensor", "_tensor_to_object")


def copies_between_gpus(stack: Stack) -> bool:
    return has(stack, "parallel/comm.py") or has(stack, "cuda/comm.py")


def in_training(stack: Stack) -> bool:
    return operation_in(stack) is not None or any(package_of(f.file) == "torch" and "/optim/" in f.file for f in stack)


def in_shutdown(stack: Stack) -> bool:
    stack = own_stack(stack)
    at_exit = has(stack, "threading.py", "_shutdown") or has(stack, "multiprocessing/util.py", "_exit_function")
    return at_exit or has(stack, "distributed_c10d.py", "destroy_process_group")


def waits_for_other_nodes(stack: Stack) -> bool:
    """torchrun's agent, before its ranks start or after they have ended."""
    return has(stack, "elastic/agent/server/api.py", "_rendezvous", "_exit_barrier")


def is_launcher(stack: Stack) -> bool:
    joins = any(f.file.endswith("multiprocessing/spawn.py") and name_of(f) == "join" for f in stack)
    return joins or any(_LAUNCHER_FILE.search(frame.file) for frame in stack)


def in_trainer_log_save_eval(stack: Stack) -> bool:
    """Whether a call is for the logging, saving or evaluating that a callback can ask of Trainer in mid-epoch."""
    return has(stack, "transformers/trainer.py", "_maybe_log_save_evaluate")


def runs_ray_train(stack: Stack) -> bool:
    """Ray Train calls the user's function on a thread of its own."""
    return has(stack, "thread_runner.py", "_run_target") or has(stack, "air/_internal/util.py", "run")


def rests_in_an_event_loop(stack: Stack) -> bool:
    """No task is running. uvloop has no Python frames of its own."""
    inner = stack[1:2] if has(stack[:1], "selectors.py") else stack[:1]
    runs = has(inner, "asyncio/base_events.py", "_run_once", "run_forever") or has(inner, "asyncio/runners.py", "run")
    return runs or has(inner, "uvloop/__init__.py", "run")


def serves_a_notebook(stack: Stack) -> bool:
    """The main thread of a kernel, or of Jupyter's server. From ipykernel 6 and 7, and jupyter_server 2."""
    return serves_cells(stack) or has(stack, "jupyter_server/serverapp.py", "start")


def serves_cells(stack: Stack) -> bool:
    return has(stack, "ipykernel/kernelapp.py", "start")


def runs_a_cell(stack: Stack) -> bool:
    return has(stack, "core/interactiveshell.py", "run_code")


def handles_a_request(stack: Stack) -> bool:
    """From CPython 3.6 to 3.14, uvicorn 0.30, aiohttp 3.10 and grpcio 1.66."""
    return any(has(stack, *handler.split()) for handler in _HANDLERS)


def in_exit_handler(stack: Stack) -> bool:
    """For a main thread. Once its program has returned, its stack no longer starts with one."""
    starts = ("<module>", "_run_module_as_main", "_bootstrap")
    return 0 < len(stack) < _COMPLETE_BELOW and name_of(stack[-1]) not in starts


def in_loader_worker(stack: Stack) -> bool:
    return has(stack, "data/_utils/worker.py", "_worker_loop")


def runs_a_task(stack: Stack) -> bool:
    """For a pool or a loader, so somebody has asked for what it does."""
    pools = ("futures/thread.py run", "futures/process.py _process_worker", "multiprocessing/pool.py worker")
    return in_loader_worker(stack) or any(has(stack, *pool.split()) for pool in pools)


def packages_in(stack: Stack) -> set[str | None]:
    return {package_of(frame.file) for frame in own_stack(stack)} - {"stdlib"}


@functools.lru_cache(maxsize=4096)
def is_housekeeping(stack: Stack) -> bool:
    """The probe's thread, or one of a progress bar, a metrics client or a kernel: it serves only its own library."""
    packages = packages_in(stack)
    return packages <= _HOUSEKEEPERS if packages else bool(stack) and not own_stack(stack)


@functools.lru_cache(maxsize=4096)
def awaits_orders(stack: Stack) -> bool:
    """A library's helper at rest, which does nothing until the job asks, though it may wake on a timer."""
    rows = (row for row in _HELPERS if has(stack, row[0], row[1]))
    return own_frame(stack) is None and any(has(own_stack(stack), *resting.split()) for _, _, resting in rows)
