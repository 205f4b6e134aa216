"""What a thread's native frames say that it waits for. Each row is a variety of wait, in `wording/waits.py`."""

import re
from collections.abc import Sequence

# A pattern for "FUNCTION in LIBRARY", and one for a frame further out, if that matters. The first row that fits counts.
# Seen with py-spy 0.4.4, torch 2.13 and glibc 2.36, but for NCCL's and CUDA's, which are read from the source of
# torch 2.4 to 2.14 and NCCL 2.30.7.
_ROWS = (
    ("gil", r"pthread_cond_timedwait|take_gil", r"gil_scoped_|PyEval_RestoreThread|PyGILState_Ensure"),
    ("heap_lock", r"__lll_lock_wait_private", r"\b(?:malloc|calloc|realloc|free|cfree)\b"),
    ("loader_lock", r"pthread_mutex_lock", r"\bdlopen\b"),
    ("openmp", r" in lib(?:g|i)?omp", ""),
    ("nccl_first_rank", r"broadcastUniqueNCCLID", ""),
    ("gloo_peer", r"connectFullMesh", ""),
    ("nccl_setup", r"(?:init|get)NCCLComm|ncclCommInitRank|ncclCommSplit|bootstrapInit", ""),
    ("nccl_teardown", r"ncclCommDestroy|ncclCommAbort|commReclaim", ""),
    ("nccl_connection", r"ncclGroupEndInternal|asyncJobLaunch|ncclTransportP2pSetup", ""),
    ("store_key", r"c10d::(?:TCPStore::doWait|FileStore::wait)", ""),
    ("gloo_receive", r"UnboundBuffer::waitRecv", ""),
    ("gradients", r"c10d::Reducer::finalize_backward", ""),
    ("collective_work", r"c10d::Work::wait|WorkNCCL::wait", ""),
    ("gpu_allocator", r"\bcudaFree\b|\bcudaMalloc\b|release_cached_blocks", ""),
    ("gpu_work", r"cuda(?:Stream|Device)Synchronize|_local_scalar_dense_cuda", ""),
    ("python_lock", r"PyThread_acquire_lock_timed", ""),
)
VARIETIES = frozenset(row[0] for row in _ROWS)
_PLUMBING = re.compile(r"^0x| in (?:libc[.-]|libpthread|libstdc\+\+|ld-|(?:lib)?python)")
_IN_CUDA = re.compile(r" in lib(?:cuda|cublas|cudnn|nccl|c10_cuda|torch_cuda|amdhip|hsa-runtime|rccl|torch_hip)")
_IN_TORCH_DISTRIBUTED = re.compile(r"\bc10d::")
_SHARED_BY_ALL = re.compile(
    r"$|libc[.-]|libpthread|librt[.-]|libstdc\+\+|ld-|\[?(?:linux-)?vdso|libffi|_ctypes|libtorch_python"
)
"""Libraries of the system, and glue. A thread that polls is found in these too, so they alone say nothing."""

NativeStack = Sequence[tuple[str, str]]


def variety_of(stack: NativeStack) -> str:
    frames = [f"{function} in {library}" for function, library in stack]
    for variety, inner, outer in _ROWS:
        depth = next((depth for depth, frame in enumerate(frames) if re.search(inner, frame)), None)
        # OpenMP's frames also lie under any work that it runs.
        if depth is None or (variety == "openmp" and not all(map(_PLUMBING.search, frames[:depth]))):
            continue
        if any(re.search(outer, frame) for frame in frames[depth:]):
            return variety
    return ""


def is_in_cuda(stack: NativeStack) -> bool:
    """Whether the thread is inside CUDA, NCCL or torch's layer over them. The driver's functions have no names."""
    return any(_IN_CUDA.search(f"{function} in {library}") for function, library in stack)


def is_in_host_code(stack: NativeStack) -> bool:
    """Whether the frames were read well enough to show code that has nothing to do with a GPU or a collective."""
    if is_in_cuda(stack) or any(_IN_TORCH_DISTRIBUTED.search(function) for function, _ in stack):
        return False
    return any(not _SHARED_BY_ALL.match(library) for _, library in stack)


def innermost_call(stack: NativeStack) -> tuple[str, str] | None:
    """The first that has a name, and is neither libc's nor the interpreter's; or else the first with a name."""
    named = [frame for frame in stack if not frame[0].startswith("0x")]
    return next((frame for frame in named if not _PLUMBING.search(" in ".join(frame))), named[0] if named else None)


def loads_a_library(stack: NativeStack) -> bool:
    return any(re.search(r"\bdlopen\b", function) for function, _ in stack)
