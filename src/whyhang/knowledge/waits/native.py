"""Waits in native code, and threads that are not seen to wait at all.

The native frames were seen with py-spy 0.4.4, torch 2.13 and glibc 2.36, except NCCL's and CUDA's, which are read
from the source of torch 2.4 to 2.14 and NCCL 2.30.7.
"""

from whyhang.model.waits import NO_WAIT, Kind, NativePattern, WaitFlag, WaitType

UNKNOWN = NO_WAIT.general
RUNNING = WaitType(
    name="running",
    kind=Kind.RUNNING,
    is_general=True,
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_HIDE_A_GPU_WAIT),
    cause="busy_loop",
)
DEVICE = WaitType(
    name="device",
    kind=Kind.DEVICE,
    is_general=True,
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_BE_IN_TORCH, WaitFlag.SPINS),
)
GIL = WaitType(
    name="gil",
    kind=Kind.GIL,
    is_general=True,
    native_frames=NativePattern(
        r"pthread_cond_timedwait|take_gil", outer_frame=r"gil_scoped_|PyEval_RestoreThread|PyGILState_Ensure"
    ),
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_BE_IN_TORCH, WaitFlag.SPINS),
)
NATIVE = WaitType(
    name="native",
    kind=Kind.NATIVE,
    is_general=True,
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_BE_IN_TORCH, WaitFlag.VAGUE_WITHOUT_VARIETY),
)
PEERS = WaitType(
    name="peers",
    kind=Kind.NATIVE,
    flags=(WaitFlag.SPINS,),
)
RPC = WaitType(
    name="rpc",
    kind=Kind.NATIVE,
)
TORCH_FUTURE = WaitType(
    name="torch_future",
    kind=Kind.NATIVE,
    flags=(WaitFlag.WOKEN_BY_OTHERS,),
)

HEAP_LOCK = WaitType(
    name="heap_lock",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"__lll_lock_wait_private", outer_frame=r"\b(?:malloc|calloc|realloc|free|cfree)\b"),
    cause="lock_deadlock",
)
LOADER_LOCK = WaitType(
    name="loader_lock",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"pthread_mutex_lock", outer_frame=r"\bdlopen\b"),
    cause="lock_deadlock",
)
OPENMP = WaitType(
    name="openmp",
    kind=Kind.NATIVE,
    # OpenMP's frames also lie under any work that it runs.
    native_frames=NativePattern(r" in lib(?:g|i)?omp", is_innermost=True),
)
NCCL_FIRST_RANK = WaitType(
    name="nccl_first_rank",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"broadcastUniqueNCCLID"),
)
GLOO_PEER = WaitType(
    name="gloo_peer",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"connectFullMesh"),
)
NCCL_SETUP = WaitType(
    name="nccl_setup",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"(?:init|get)NCCLComm|ncclCommInitRank|ncclCommSplit|bootstrapInit"),
)
NCCL_TEARDOWN = WaitType(
    name="nccl_teardown",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"ncclCommDestroy|ncclCommAbort|commReclaim"),
)
NCCL_CONNECTION = WaitType(
    name="nccl_connection",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"ncclGroupEndInternal|asyncJobLaunch|ncclTransportP2pSetup"),
)
STORE_KEY = WaitType(
    name="store_key",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"c10d::(?:TCPStore::doWait|FileStore::wait)"),
)
GLOO_RECEIVE = WaitType(
    name="gloo_receive",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"UnboundBuffer::waitRecv"),
)
GRADIENTS = WaitType(
    name="gradients",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"c10d::Reducer::finalize_backward"),
)
COLLECTIVE_WORK = WaitType(
    name="collective_work",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"c10d::Work::wait|WorkNCCL::wait"),
)
GPU_ALLOCATOR = WaitType(
    name="gpu_allocator",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"\bcudaFree\b|\bcudaMalloc\b|release_cached_blocks"),
)
GPU_WORK = WaitType(
    name="gpu_work",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"cuda(?:Stream|Device)Synchronize|_local_scalar_dense_cuda"),
)
PYTHON_LOCK = WaitType(
    name="python_lock",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"PyThread_acquire_lock_timed"),
    cause="lock_deadlock",
)
