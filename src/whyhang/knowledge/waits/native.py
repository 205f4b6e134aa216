"""Waits in native code, and threads that are not seen to wait at all.

The native frames were seen with py-spy 0.4.4, torch 2.13 and glibc 2.36, except NCCL's and CUDA's, which are read
from the source of torch 2.4 to 2.14 and NCCL 2.30.7.
"""

from whyhang.knowledge.next_steps import STUCK_GPU
from whyhang.knowledge.waits.remedies import ONE_LOCK_ORDER, SET_THE_KEY
from whyhang.model.waits import NO_WAIT, Kind, NativePattern, WaitFlag, WaitType

_SET_UP = "See that every member of the group comes to this call. If all do, `whyhang doctor` tests the network."

UNKNOWN = NO_WAIT.general  # Declared in `model`, where it is the default of every state.
RUNNING = WaitType(
    name="running",
    kind=Kind.RUNNING,
    is_general=True,
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_HIDE_A_GPU_WAIT),
    cause="busy_loop",
    remedy="If this work should have ended by now, look at the loop's exit condition, and at the data that it has.",
)
DEVICE = WaitType(
    name="device",
    kind=Kind.DEVICE,
    is_general=True,
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_BE_IN_TORCH, WaitFlag.SPINS),
    awaited="its GPU",
    remedy=STUCK_GPU,
)
GIL = WaitType(
    name="gil",
    kind=Kind.GIL,
    is_general=True,
    native_frames=NativePattern(
        r"pthread_cond_timedwait|take_gil", outer_frame=r"gil_scoped_|PyEval_RestoreThread|PyGILState_Ensure"
    ),
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_BE_IN_TORCH, WaitFlag.SPINS),
    awaited="the GIL",
)
NATIVE = WaitType(
    name="native",
    kind=Kind.NATIVE,
    is_general=True,
    flags=(WaitFlag.IN_NATIVE_CODE, WaitFlag.MAY_BE_IN_TORCH, WaitFlag.VAGUE_WITHOUT_VARIETY),
    awaited="something in native code",
)
PEERS = WaitType(
    name="peers",
    kind=Kind.NATIVE,
    flags=(WaitFlag.SPINS,),
    awaited="its peers, in {{ target }}",
    remedy=(
        "Every process must make the same collectives in the same order."
        "{% if not is_launched %} `whyhang run` compares their calls.{% endif %}"
    ),
)
JOINING = WaitType(
    name="joining",
    kind=Kind.NATIVE,
    awaited="the other members of a group of its own, in init_process_group",
    remedy="Every member of that group must get there. See whether each rank that it counts has started its helper.",
)
TORCH_FUTURE = WaitType(
    name="torch_future",
    kind=Kind.NATIVE,
    flags=(WaitFlag.WOKEN_BY_OTHERS,),
    awaited="a future of torch's",
    remedy="Find the code that should call `set_result` on this future, and why it no longer runs.",
)

HEAP_LOCK = WaitType(
    name="heap_lock",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"__lll_lock_wait_private", outer_frame=r"\b(?:malloc|calloc|realloc|free|cfree)\b"),
    cause="lock_deadlock",
    awaited="the lock of glibc's heap",
    remedy=(
        "A signal handler or a fork has interrupted `malloc`. Start workers with `spawn`, and switch off native "
        "profilers and crash handlers."
    ),
)
LOADER_LOCK = WaitType(
    name="loader_lock",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"pthread_mutex_lock", outer_frame=r"\bdlopen\b"),
    cause="lock_deadlock",
    awaited="the dynamic loader's lock",
    remedy="Another thread is loading a library. Do all imports before any thread starts.",
)
OPENMP = WaitType(
    name="openmp",
    kind=Kind.NATIVE,
    # OpenMP's frames also lie under any work that it runs.
    native_frames=NativePattern(r" in lib(?:g|i)?omp", is_innermost=True),
    awaited="OpenMP's threads",
    remedy="Try OMP_NUM_THREADS=1: if that helps, two OpenMP runtimes or a fork have broken its pool.",
)
NCCL_FIRST_RANK = WaitType(
    name="nccl_first_rank",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"broadcastUniqueNCCLID"),
    awaited="the group's first rank to reach its first collective, and set NCCL up",
    remedy="See what the group's first rank is doing: it has not come to this collective.",
)
GLOO_PEER = WaitType(
    name="gloo_peer",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"connectFullMesh"),
    awaited="a peer to connect to its new gloo group",
    remedy=_SET_UP,
)
NCCL_SETUP = WaitType(
    name="nccl_setup",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"(?:init|get)NCCLComm|ncclCommInitRank|ncclCommSplit|bootstrapInit"),
    awaited="the other members, to set up NCCL's communicator",
    remedy=_SET_UP,
)
NCCL_TEARDOWN = WaitType(
    name="nccl_teardown",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"ncclCommDestroy|ncclCommAbort|commReclaim"),
    awaited="NCCL's communicator to be torn down",
    remedy="Have every rank finish its collectives, and destroy its groups in the same order.",
)
NCCL_CONNECTION = WaitType(
    name="nccl_connection",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"ncclGroupEndInternal|asyncJobLaunch|ncclTransportP2pSetup"),
    awaited="NCCL's first connection to a peer",
    remedy=_SET_UP,
)
STORE_KEY = WaitType(
    name="store_key",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"c10d::(?:TCPStore::doWait|FileStore::wait)"),
    awaited="a key in the distributed store",
    remedy=SET_THE_KEY,
)
GLOO_RECEIVE = WaitType(
    name="gloo_receive",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"UnboundBuffer::waitRecv"),
    awaited="data from a gloo peer",
)
GRADIENTS = WaitType(
    name="gradients",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"c10d::Reducer::finalize_backward"),
    awaited="DDP's reduction of the gradients",
)
COLLECTIVE_WORK = WaitType(
    name="collective_work",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"c10d::Work::wait|WorkNCCL::wait"),
    awaited="a collective to finish",
)
GPU_ALLOCATOR = WaitType(
    name="gpu_allocator",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"\bcudaFree\b|\bcudaMalloc\b|release_cached_blocks"),
    awaited="its GPU, to allocate or free memory",
    remedy="GPU memory may be short, and freeing some waits for unfinished collectives. Try a smaller batch.",
)
GPU_WORK = WaitType(
    name="gpu_work",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"cuda(?:Stream|Device)Synchronize|_local_scalar_dense_cuda"),
    awaited="earlier work on its GPU",
)
PYTHON_LOCK = WaitType(
    name="python_lock",
    kind=Kind.NATIVE,
    native_frames=NativePattern(r"PyThread_acquire_lock_timed"),
    cause="lock_deadlock",
    awaited="a Python lock",
    remedy=ONE_LOCK_ORDER,
)
