"""Where the probe takes hold of each inference engine, and what it reads there.

A row whose method is gone, or whose `read` fails, switches off and becomes a gap. `read` only reads attributes.
A library that is added here is added to the end of `boot/whyhang_boot.py` too.
"""

import time
from typing import Any, Iterator, NamedTuple, Optional, Tuple

SENT_AS_CODE = "a function"
"""The name of a call for which a worker is sent the function itself."""


class Row(NamedTuple):
    part: str
    """What the method is to the engine, which also says what `read` is given and what it returns.

    - steps: a step ends. From the method's arguments, the number of tokens that it computed.
    - control_calls: the workers have finished a call that is no step. No `read`.
    - loop: the process is ready to run the engine's loop, and will do nothing else. No `read`.
    - calls: a worker takes a call from the engine. From the method's arguments, the call's name, and its tokens
      if it is a step.
    - accepted, scheduled: from the object, the wall time at which each unfinished request came, or None for it.
    - open_calls, is_paused: from the object, a number and a truth value.
    - collectives: from the object, a `Group`, or None if its members are not ranks of this process's world.
    - side_collectives: a call on a group that works through its store alone. No `read`.
    """
    module: str
    method: str
    """The class and the method, with a dot between."""
    read: Any = None
    op: str = ""
    """For a collective, its name in `torch.distributed`."""
    place: Optional[int] = None
    """For a collective, the argument after `self` whose size all members must agree on."""
    function: Any = None
    """For a worker's calls: from a call's name and the method's arguments, the function that it runs."""
    parts_of_a_step: Tuple[str, ...] = ()
    """For a worker's calls: the names of those that make up the model's steps."""

    @property
    def is_of_layers(self) -> bool:
        """Whether this is a collective that a model makes in each of its layers. A broadcast carries weights."""
        return self.part == "collectives" and self.op != "broadcast"

    @property
    def serves_side_groups(self) -> bool:
        """Whether the method is also called for groups beside the process's world."""
        return self.method.startswith("PyNcclCommunicator.")


class Group(NamedTuple):
    backend: str
    torch_group: Any
    """A process group with the same members."""
    name: Optional[str] = None


# vLLM 0.32. The rows for pynccl and the custom all-reduce are from its source, and have not run on a GPU.


def _vllm_call(worker: Any, rpc_request: Any) -> Tuple[str, Optional[int]]:
    method = rpc_request[0]
    if method == "execute_model":
        return method, int(rpc_request[1][0].total_num_scheduled_tokens)
    return method if type(method) is str else SENT_AS_CODE, None


def _vllm_method(name: str, worker: Any, rpc_request: Any) -> Any:
    return getattr(type(worker.worker.worker), name, None)


def _vllm_scheduled(scheduler: Any) -> Iterator[float]:
    """A request stays after its end while its cache is sent elsewhere, and while its client has no more input."""
    for request in list(scheduler.requests.values()):
        if not request.status.name.startswith(("FINISHED", "WAITING_FOR_STREAMING")):
            yield request.arrival_time


def _vllm_accepted(processor: Any) -> Iterator[Optional[float]]:
    for request in list(processor.request_states.values()):
        awaits_its_client = getattr(request, "streaming_input", False) and request.input_chunk_queue is None
        if not awaits_its_client:
            yield request.stats.arrival_time if request.stats else None


def _vllm_shm(shm: Any) -> Group:
    return Group("shm", shm.communicator.device_group, shm.communicator.unique_name)


def _vllm_pynccl(communicator: Any) -> Optional[Group]:
    return None if communicator.disabled else Group("pynccl", communicator.group)


def _vllm_custom(communicator: Any) -> Group:
    return Group("custom_all_reduce", communicator.group)


# SGLang 1.0.1. Its rows are from its source, and have run only on a mock.


def _sglang_tokens(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> int:
    """A rank with no request of its own runs an empty batch beside those that have some."""
    if batch.forward_mode.name == "IDLE" or not batch.reqs:
        return 0
    is_prefill = batch.forward_mode.name in ("EXTEND", "MIXED")
    return int((is_prefill and batch.extend_num_tokens) or len(batch.reqs))


def _sglang_scheduled(scheduler: Any) -> Iterator[None]:
    """Only the lengths of its lists are read, since its own thread changes them all the time."""
    running = (scheduler.chunked_reqs, scheduler.prefill_launched_reqs, scheduler.running_reqs)
    for held in (scheduler.waiting_queue, scheduler.grammar_manager.grammar_queue, *running):
        yield from [None] * len(held)


def _sglang_accepted(manager: Any) -> Iterator[Optional[float]]:
    clock_began_at = time.time() - time.perf_counter()
    for state in list(manager.rid_to_state.values()):
        if not state.finished:
            came_at = state.time_stats.created_time
            yield clock_began_at + came_at if came_at else None


def _no_tokens(scheduler: Any) -> int:
    return 0


_SGLANG = "sglang.srt.managers.scheduler"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_CORE = "vllm.v1.engine.core"
_EXECUTOR = "vllm.v1.executor.multiproc_executor"
_SHM = "vllm.distributed.device_communicators.cpu_communicator"
_PYNCCL = "vllm.distributed.device_communicators.pynccl"
_UTILS = "vllm.distributed.utils"
_CUSTOM = "vllm.distributed.device_communicators.custom_all_reduce"

LAST_HANDLERS = ("run_engine_core",)
"""The functions that log the error with which an engine ends. It is killed before it has finished raising that."""

ROWS = (
    Row(
        "steps",
        _SCHEDULER,
        "Scheduler.update_from_output",
        lambda _, scheduler_output, *args, **kwargs: int(scheduler_output.total_num_scheduled_tokens),
    ),
    Row("scheduled", _SCHEDULER, "Scheduler.__init__", _vllm_scheduled),
    Row("is_paused", _SCHEDULER, "Scheduler.__init__", lambda scheduler: bool(scheduler._pause_state)),
    Row("control_calls", _CORE, "EngineCore.collective_rpc"),
    Row("loop", _CORE, "EngineCoreProc.__init__"),
    Row(
        "calls",
        _EXECUTOR,
        "WorkerProc._execute_worker_rpc",
        _vllm_call,
        function=_vllm_method,
        parts_of_a_step=("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch"),
    ),
    Row("accepted", "vllm.v1.engine.output_processor", "OutputProcessor.__init__", _vllm_accepted),
    Row("open_calls", "vllm.v1.engine.core_client", "MPClient.__init__", lambda client: len(client.utility_results)),
    # Compiled code on a GPU reaches these through a custom operator, so dynamo never traces them there.
    Row("collectives", _SHM, "_CPUSHMDistributed.all_reduce", _vllm_shm, "all_reduce", 0),
    Row("collectives", _SHM, "_CPUSHMDistributed.gather", _vllm_shm, "gather", 0),
    Row("collectives", _SHM, "_CPUSHMDistributed.all_gather_into_tensor", _vllm_shm, "all_gather", 1),
    Row("collectives", _PYNCCL, "PyNcclCommunicator.all_reduce", _vllm_pynccl, "all_reduce", 0),
    Row("collectives", _PYNCCL, "PyNcclCommunicator.all_gather", _vllm_pynccl, "all_gather", 1),
    Row("collectives", _PYNCCL, "PyNcclCommunicator.all_gatherv", _vllm_pynccl, "all_gather", 0),
    Row("collectives", _PYNCCL, "PyNcclCommunicator.reduce_scatter", _vllm_pynccl, "reduce_scatter", 1),
    Row("collectives", _PYNCCL, "PyNcclCommunicator.reduce_scatterv", _vllm_pynccl, "reduce_scatter", 1),
    Row("collectives", _PYNCCL, "PyNcclCommunicator.broadcast", _vllm_pynccl, "broadcast", 0),
    Row("side_collectives", _UTILS, "StatelessProcessGroup.broadcast", op="broadcast", place=0),
    Row("side_collectives", _UTILS, "StatelessProcessGroup.broadcast_obj", op="broadcast"),
    Row("collectives", _CUSTOM, "CustomAllreduce.all_reduce", _vllm_custom, "all_reduce", 0),
    Row("steps", _SGLANG, "Scheduler.process_batch_result", _sglang_tokens),
    # A turn of its loop that finds no batch to run ends in one of these two.
    Row("steps", _SGLANG, "Scheduler.on_idle", _no_tokens),
    Row("steps", _SGLANG, "Scheduler._record_scheduler_state_for_paused_engine", _no_tokens),
    Row("scheduled", _SGLANG, "Scheduler.__init__", _sglang_scheduled),
    Row("is_paused", _SGLANG, "Scheduler.__init__", lambda scheduler: bool(scheduler.pause_state.paused)),
    Row("control_calls", _SGLANG, "Scheduler.send_control_output"),
    Row("loop", _SGLANG, "Scheduler.__init__"),
    Row("accepted", "sglang.srt.managers.tokenizer_manager", "TokenizerManager.__init__", _sglang_accepted),
)
