"""What a Python stack alone says about a thread: whose code it runs, in which operation, and in which role.

Stacks have their innermost frame first. `torch_frames.py` and `python_frames.py` have the tests for single functions.
"""

import functools
import re

from whyhang.knowledge.launchers import is_launcher_file
from whyhang.knowledge.libraries import BACKGROUND_THREADS, HOUSEKEEPING_PACKAGES, REQUEST_HANDLERS, TASK_RUNNERS
from whyhang.knowledge.libraries.schema import Function
from whyhang.knowledge.libraries.table import LOADER_WORKER_LOOP
from whyhang.knowledge.library_collectives import library_operation_in
from whyhang.knowledge.operations import OPERATIONS
from whyhang.knowledge.packages import package_of, user_frames
from whyhang.model import Frame, Stack, State, Thread

_OPERATION_FUNCTION = re.compile(
    rf"(?:monitored_)?_?(?P<operation>{'|'.join(OPERATIONS)})"
    r"(?:_(?:object|object_list|into_tensor|tensor|single|base|coalesced|multigpu))?$"
)
_OPERATION_FILES = ("distributed_c10d.py", "_functional_collectives.py")
_NEW_GROUP_FUNCTIONS = frozenset({"new_group", "_new_process_group_helper"})
_DDP_BROADCASTS = frozenset(
    {
        "_distributed_broadcast_coalesced",
        "_dist_broadcast_coalesced",
        "_sync_params_and_buffers",
        "_verify_param_shape_across_processes",
    }
)
_PROGRAM_ENTRIES = ("<module>", "_run_module_as_main", "_bootstrap")
"""The outermost function of a main thread that runs a script, a module, or a target of multiprocessing."""
PROGRAM_START = Frame("<frozen runpy>", 0, "_run_module_as_main")
"""Stands for the outer frames of a main thread's stack, where they are left out. It is no code of the user's."""
_IMPORT_MACHINERY = re.compile(r"^<frozen (?:importlib|zipimport)|importlib/(?:__init__|_bootstrap\w*|util)\.py$")
_CUT_AT_FRAMES = 100
"""The probe cuts a stack short at this depth, so only a shorter one shows where its thread began."""


def name_of(frame: Frame) -> str:
    """Return the name of a frame's function without its class, which only some sources give."""
    return frame.function.rpartition(".")[2]


@functools.lru_cache(maxsize=4096)
def has(stack: Stack, file: str, *functions: str) -> bool:
    """Whether a stack has a frame of a library's file whose path ends so, in one of `functions` if any are given."""
    for frame in stack:
        if not frame.file.endswith(file) or not package_of(frame.file):
            continue
        if not functions or name_of(frame) in functions:
            return True
    return False


def _is_inside(stack: Stack, function: Function) -> bool:
    return has(stack, function.file, function.name)


# Whose code it is.


@functools.lru_cache(maxsize=4096)
def own_stack(stack: Stack) -> Stack:
    """Return a stack without the probe's frames, and without those that a forked child inherited from its parent."""
    frames = []
    for frame in stack:
        if package_of(frame.file) != "whyhang":
            frames.append(frame)
        if has((frame,), "multiprocessing/process.py", "_bootstrap"):
            break
    return tuple(frames)


@functools.lru_cache(maxsize=4096)
def own_code(stack: Stack) -> Stack:
    """Return the user's frames of `own_stack`."""
    return user_frames(own_stack(stack))


@functools.lru_cache(maxsize=4096)
def own_frame(stack: Stack) -> Frame | None:
    """Return the user's innermost frame of `own_stack`."""
    frames = own_code(stack)
    return frames[0] if frames else None


@functools.lru_cache(maxsize=4096)
def deciding_code(stack: Stack) -> Stack:
    """Return the frames whose branches and loops decide which calls are made: all but Python's own and torch's."""
    return tuple(frame for frame in own_stack(stack) if package_of(frame.file) not in ("stdlib", "torch"))


def place_of(stack: Stack) -> Frame | None:
    """Return the frame to show for a stack: the user's innermost one, or else a library's."""
    frames = own_code(stack) or [frame for frame in own_stack(stack) if not is_import_machinery(frame)]
    return frames[0] if frames else None


def is_import_machinery(frame: Frame) -> bool:
    """Whether a frame is of the code with which Python finds and loads any module."""
    return package_of(frame.file) == "stdlib" and _IMPORT_MACHINERY.search(frame.file) is not None


def stack_of(state: State) -> Stack:
    """Return the stack on which a waiting thread made its call. On a device, the host may have gone on since."""
    recorded = state.position.call.stack if state.position else ()
    if own_frame(recorded):
        return recorded
    return with_origin(state.stack or recorded, state.thread)


def with_origin(stack: Stack, thread: Thread | None) -> Stack:
    """Return the stack of a library's thread, such as that of `async_save`, joined to the stack that started it."""
    if thread is None or not thread.origin or own_frame(stack):
        return stack
    library_frames = [frame for frame in stack if package_of(frame.file) != "stdlib"]
    return (*library_frames, *thread.origin)


@functools.lru_cache(maxsize=4096)
def function_at(stack: Stack) -> str:
    """Return the user's innermost function that has a name, unlike a comprehension."""
    for frame in own_code(stack) or [place_of(stack)]:
        if frame and not name_of(frame).startswith("<"):
            return name_of(frame)
    return "<module>"


def library_part(stack: Stack) -> Stack:
    """Return the frames that the user's innermost one has called."""
    stack = own_stack(stack)
    frame = own_frame(stack)
    return stack[: stack.index(frame)] if frame else stack


def packages_in(stack: Stack) -> set[str | None]:
    """Return the packages on a stack, apart from the standard library. None stands for the user's code."""
    return {package_of(frame.file) for frame in own_stack(stack)} - {"stdlib"}


# Which operation it is in.


@functools.lru_cache(maxsize=4096)
def operation_in(stack: Stack) -> str | None:
    """Return the collective, transfer or rendezvous that a stack is inside. "backward" may or may not hold one."""
    in_torch = tuple(frame for frame in library_part(stack) if package_of(frame.file) == "torch")
    functions = {name_of(frame) for frame in in_torch if "distributed" in frame.file or "parallel" in frame.file}
    if "init_process_group" in functions:
        return "init_process_group"
    if functions & _NEW_GROUP_FUNCTIONS:
        return "new_group"
    for frame in in_torch:
        match = _OPERATION_FUNCTION.match(name_of(frame))
        if match and frame.file.endswith(_OPERATION_FILES):
            return match["operation"]
    if has(in_torch, "_functional_collectives.py", "wait_tensor"):
        return "wait"
    if functions & _DDP_BROADCASTS:
        return "broadcast"
    if in_backward(library_part(stack)):
        return "backward"
    if in_torch and in_torch[0] == own_stack(stack)[0] and _is_ddp_forward(in_torch[0]):
        return "broadcast"
    return library_operation_in(own_stack(stack))


def _is_ddp_forward(frame: Frame) -> bool:
    """Whether a frame is DDP's `forward`. As the innermost frame, it is in a broadcast that C++ makes."""
    return frame.file.endswith("parallel/distributed.py") and name_of(frame) in ("forward", "_pre_forward")


def in_backward(stack: Stack) -> bool:
    """Whether the thread is inside `torch.autograd.backward` or `grad`."""
    return has(stack, "autograd/__init__.py", "backward", "grad")


def pickles_for_a_collective(stack: Stack) -> bool:
    """Whether a collective on Python objects is pickling or unpickling one, rather than communicating."""
    return has(stack, "distributed_c10d.py", "_object_to_tensor", "_tensor_to_object")


def copies_between_gpus(stack: Stack) -> bool:
    """Whether the thread is inside torch's functions that copy tensors between the GPUs of one process."""
    return has(stack, "parallel/comm.py") or has(stack, "cuda/comm.py")


def in_training(stack: Stack) -> bool:
    """Whether the thread is inside an operation, a backward pass or an optimizer."""
    if operation_in(stack) is not None:
        return True
    return any(package_of(frame.file) == "torch" and "/optim/" in frame.file for frame in stack)


def in_trainer_log_save_eval(stack: Stack) -> bool:
    """Whether a call is for the logging, saving or evaluating that a callback can ask of Trainer in mid-epoch."""
    return has(stack, "transformers/trainer.py", "_maybe_log_save_evaluate")


def in_shutdown(stack: Stack) -> bool:
    """Whether the thread is joining threads or children at exit, or destroying its process group."""
    stack = own_stack(stack)
    return (
        has(stack, "threading.py", "_shutdown")
        or has(stack, "multiprocessing/util.py", "_exit_function")
        or has(stack, "distributed_c10d.py", "destroy_process_group")
    )


def in_exit_handler(stack: Stack) -> bool:
    """Whether a main thread's program has returned, so that its stack no longer starts with one."""
    if not stack or len(stack) >= _CUT_AT_FRAMES:
        return False
    return name_of(stack[-1]) not in _PROGRAM_ENTRIES


# Which role its thread has.


def is_launcher(stack: Stack) -> bool:
    """Whether any frame is a launcher's, or is `mp.spawn` waiting for its ranks."""
    for frame in stack:
        if is_launcher_file(frame.file):
            return True
        if frame.file.endswith("multiprocessing/spawn.py") and name_of(frame) == "join":
            return True
    return False


def runs_a_launcher(stack: Stack) -> bool:
    """Whether the thread is in a launcher's code, and in none of the user's that the launcher has called.

    A rank has a launcher's frames too, if that forked it or was given a function to run.
    """
    for frame in own_stack(stack):
        if is_launcher_file(frame.file):
            return True
        if package_of(frame.file) is None:
            return False
    return False


def waits_for_other_nodes(stack: Stack) -> bool:
    """Whether torchrun's agent waits for the other agents, before its ranks start or after they have ended."""
    return has(stack, "elastic/agent/server/api.py", "_rendezvous", "_exit_barrier")


def runs_ray_train(stack: Stack) -> bool:
    """Whether this is the thread on which Ray Train calls the user's function."""
    return has(stack, "thread_runner.py", "_run_target") or has(stack, "air/_internal/util.py", "run")


def rests_in_an_event_loop(stack: Stack) -> bool:
    """Whether the thread is in an event loop that runs no task. uvloop has no Python frames of its own."""
    innermost = stack[1:2] if has(stack[:1], "selectors.py") else stack[:1]
    return (
        has(innermost, "asyncio/base_events.py", "_run_once", "run_forever")
        or has(innermost, "asyncio/runners.py", "run")
        or has(innermost, "uvloop/__init__.py", "run")
    )


def serves_a_notebook(stack: Stack) -> bool:
    """Whether this is the main thread of a kernel or of Jupyter's server. From ipykernel 6 and 7, jupyter_server 2."""
    return serves_cells(stack) or has(stack, "jupyter_server/serverapp.py", "start")


def serves_cells(stack: Stack) -> bool:
    """Whether this is the main thread of a notebook's kernel."""
    return has(stack, "ipykernel/kernelapp.py", "start")


def runs_a_cell(stack: Stack) -> bool:
    """Whether IPython is running a cell."""
    return has(stack, "core/interactiveshell.py", "run_code")


def handles_a_request(stack: Stack) -> bool:
    """Whether a server is handling a request."""
    return any(_is_inside(stack, handler) for handler in REQUEST_HANDLERS)


def in_loader_worker(stack: Stack) -> bool:
    """Whether this is the main thread of a DataLoader's worker."""
    return _is_inside(stack, LOADER_WORKER_LOOP)


def runs_a_task(stack: Stack) -> bool:
    """Whether the thread works for a pool or a loader, so that somebody has asked for what it does."""
    return any(_is_inside(stack, runner) for runner in TASK_RUNNERS)


@functools.lru_cache(maxsize=4096)
def is_housekeeping(stack: Stack) -> bool:
    """Whether a thread serves only its own library: the probe, a progress bar, a metrics client or a kernel."""
    packages = packages_in(stack)
    if packages:
        return packages <= HOUSEKEEPING_PACKAGES
    has_only_the_probes_frames = bool(stack) and not own_stack(stack)
    return has_only_the_probes_frames


@functools.lru_cache(maxsize=4096)
def awaits_orders(stack: Stack) -> bool:
    """Whether a library's background thread is at rest. It does nothing until the job asks, but may wake on a timer."""
    if own_frame(stack) is not None:
        return False
    return any(
        _is_inside(stack, thread.runs) and _is_inside(own_stack(stack), thread.rests_in)
        for thread in BACKGROUND_THREADS
    )
