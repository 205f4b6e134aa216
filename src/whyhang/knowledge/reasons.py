"""What an error's message says of its reason. Each reason has its own next step, in `wording/of_reasons.py`.

The words are those of torch 1.7 to 2.14, CPython 3.6 to 3.14, CUDA's error strings, and ROCr 6.2.
"""

import re
from typing import NamedTuple

from whyhang.knowledge.errors import is_the_users, is_torchs
from whyhang.model import Error

CUDA_ERROR = r"(?:CUDA|HIP) error: (?!out of)(?P<reason>[\w\x20-]{1,80})"
LOADER_DIED = r"DataLoader worker \(pid(?:\(s\))? \d{1,9}[^)]{0,200}\) (?:is killed|exited unexpectedly)"


class _Reason(NamedTuple):
    sign: str
    """Its row in `signs.py`."""
    words: str


# The first that fits counts. Only what no program can bring about is a fault of the GPU.
_REASONS = {
    "loader_shm": _Reason("loader_died", r"insufficient shared memory|out of shared memory"),
    "loader_died": _Reason("loader_died", LOADER_DIED),
    "loader_timeout": _Reason("loader_timeout", "DataLoader timed out after"),
    "bad_gpu": _Reason("cuda_error", r"uncorrectable (?:ECC|NVLink) error|reason : ECC|over nvlink or a hardware"),
    "amd_hang": _Reason("cuda_error", "HW Exception by GPU"),
    "fabric_manager": _Reason("cuda_error", "system not yet initialized"),
    "cuda_error": _Reason(
        "cuda_error", r"(?:CUDA|HIP) error: (?:unspecified launch failure|unknown error|the launch timed out)"
    ),
    "bad_index": _Reason("cuda_bug", r"Assertion [`'][^\n]{0,200}(?:[Ii]ndex|n_classes|idx|out of bounds)"),
    "device_assert": _Reason("cuda_bug", "device-side assert triggered"),
    "no_such_gpu": _Reason("cuda_bug", r"invalid device ordinal|device >= 0 && device < num_gpus"),
    "wrong_build": _Reason("cuda_bug", r"no kernel image|invalid device function|hipErrorNoBinary|unsupported toolch"),
    "old_driver": _Reason("cuda_bug", r"driver version is insufficient|driver on your system is too old"),
    "no_gpu": _Reason("cuda_bug", r"No (?:CUDA|HIP) GPUs are|no CUDA-capable device|no GPUs found|no NVIDIA driver"),
    "gpu_taken": _Reason("cuda_bug", "busy or unavailable"),
    "forked_cuda": _Reason("cuda_bug", "re-initialize CUDA in forked|CUDA error: initialization error"),
    "amd_bug": _Reason("cuda_bug", r"Memory access fault by GPU|HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL)"),
    "no_shm": _Reason("died", r"unable to (?:write to|open shared memory object|mmap)[^<\n]{0,40}</torch_"),
    "host_memory": _Reason(
        "out_of_memory", r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory|^MemoryError|low on memory"
    ),
    "out_of_memory": _Reason(
        "out_of_memory",
        "(?i:out of memory|allocate memory|not enough memory)|MemoryError|ALLOC_FAILED|ERROR_OUT_OF_RESOURCES",
    ),
    "cuda_bug": _Reason("cuda_bug", r"(?:CUDA|HIP) error|illegal memory access"),
    "unused_parameters": _Reason("unused_parameters", "finished reduction"),
    "model_differs": _Reason("model_differs", "DDP expects same model|appears not to match"),
    "size_mismatch": _Reason("size_mismatch", r"mismatch between collectives|op\.preamble"),
    "local_rank": _Reason("died", r"(?:unrecognized arguments|not used by the|No such option)[^\n]{0,200}local.rank"),
    "arguments": _Reason("died", r"unrecognized arguments|arguments are required|error: argument -|ambiguous option"),
    "not_launched": _Reason("died", r"environment variable \w{1,20} expected|^KeyError:? '(?:LOCAL_)?RANK'"),
    "not_installed": _Reason(
        "died", r"No module named|can't open file|loading shared libraries|undefined symbol|Could not load library"
    ),
    "disk_full": _Reason("died", "No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"),
    "network_files": _Reason(
        "died", "Stale file handle|No locks available|Input/output error|endpoint is not connected|support flock"
    ),
    "open_files": _Reason("died", r"Too many open files|items of ancdata"),
    "no_threads": _Reason("died", r"can't start new thread|Thread creation failed"),
    "fork_with_efa": _Reason("died", r"involving a call to the fork\(\)"),
    "corrupt_heap": _Reason("died", r"double free|(?:free|malloc|munmap_chunk)\(\):|corrupted (?:size|double)"),
}
_PATTERNS = {kind: re.compile(reason.words.replace(" ", r"\s{0,9}")) for kind, reason in _REASONS.items()}
_OF_THE_RANKS = ("unused_parameters", "model_differs", "size_mismatch")
"""Only torch compares the ranks. A library that uses such words speaks of something else."""
_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) ?([KMG]iB|bytes)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
_CONTEXT_GIB = 3
"""A process holds up to this much that torch's allocator does not know of."""


def reason_of(error: Error) -> str:
    text = f"{error.type} {error.message}".strip()
    kinds = (kind for kind, words in _PATTERNS.items() if words.search(text))
    return next((kind for kind in kinds if _can_tell(error, kind)), "died")


def _can_tell(error: Error, kind: str) -> bool:
    """Whether the code that raised an error is in a position to know of such a reason.

    A job's own `raise` says nothing of torch or of a GPU's health. It can say that memory or a disk is full.
    """
    if is_the_users(error):
        return _REASONS[kind].sign in ("died", "out_of_memory")
    return kind not in _OF_THE_RANKS or is_torchs(error)


def failure_of(error: Error) -> str:
    """The sign that a rank's own error is."""
    reason = _REASONS.get(reason_of(error))
    return reason.sign if reason else "died"


def is_out_of_memory(error: Error) -> bool:
    return failure_of(error) == "out_of_memory"


def reason_in_nccl(error: Error) -> str | None:
    """By the class of NCCL's error, which torch prints."""
    if re.search("invalid (?:usage|argument)|ncclInvalid", error.message):
        return "nccl_misused"
    return "cuda_in_nccl" if "unhandled cuda error" in error.message else None


def held_by_others(message: str) -> tuple[float, float] | None:
    """GiB of a full GPU that other processes hold, where that is much, and its size. Torch lists them from 2.1 on."""

    def sizes(*forms: str) -> list[float]:
        found = (size for form in forms for size in re.findall(form.format(_SIZE), message))
        return [float(number) * _GIB[unit] for number, unit in found]

    listed, total = sizes(r"Process \d+ has {}"), sizes(r"total capaci?ty of {}", "{} total capacity")
    if listed:  # In a container the pids are the host's, and the process does not know its own among them.
        others = sum(listed) - (0 if "this process has" in message else max(listed))
    elif total and (own := sizes("{} reserved in total", "this process has {}")):
        others = total[0] - own[0] - sum(sizes("{} free", "{} is free")[:1])
        others *= others > _CONTEXT_GIB
    else:
        return None
    return (others, total[0]) if total and others > total[0] / 5 else None
