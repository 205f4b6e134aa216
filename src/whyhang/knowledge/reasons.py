"""What an error's message says of its reason. Each reason has its own next step.

The words are those of torch 1.7 to 2.14, CPython 3.6 to 3.14, CUDA's error strings, and ROCr 6.2.
"""

import re
from typing import NamedTuple

from whyhang.knowledge.errors import is_the_users, is_torchs, loose_pattern
from whyhang.knowledge.events import SignalType, comparisons, errors
from whyhang.knowledge.events.fragments import CUDA_REPORTS_LATE
from whyhang.knowledge.next_steps import SET_DEVICE
from whyhang.knowledge.words import Words
from whyhang.model import Error

NO_KNOWN_REASON = "died"

_MORE_SHM = "Give it more shared memory (`df -h /dev/shm`): --shm-size or --ipc=host in Docker. Or lower num_workers."


class _Reason(NamedTuple):
    signal: SignalType
    """The failure signal that an error with this reason is."""
    regex: str
    """Matches the error's type and message."""
    words: Words | None = None
    """None for a reason that is named after its signal, whose words it shares."""


# The first that fits counts. Only what no program can bring about is a fault of the GPU.
_REASONS = {
    "loader_shm": _Reason(
        errors.LOADER_DIED,
        r"insufficient shared memory|out of shared memory",
        Words(summary="Shared memory ran out.", next_steps=[_MORE_SHM]),
    ),
    "loader_died": _Reason(errors.LOADER_DIED, errors.LOADER_DIED_MESSAGE),
    "loader_timeout": _Reason(errors.LOADER_TIMEOUT, "DataLoader timed out after"),
    "bad_gpu": _Reason(
        errors.CUDA_ERROR,
        r"uncorrectable (?:ECC|NVLink) error|reason : ECC|over nvlink or a hardware",
        Words(
            next_steps=[
                (
                    "Look in `dmesg -T` for the GPU's own report. Reset that GPU, and if it comes back, take the node "
                    "out of service."
                )
            ]
        ),
    ),
    "amd_hang": _Reason(
        errors.CUDA_ERROR,
        "HW Exception by GPU",
        Words(
            next_steps=[
                (
                    "Look for amdgpu lines in `dmesg -T`. If it is always the same GPU, suspect that GPU; "
                    "if not, rerun with AMD_SERIALIZE_KERNEL=3 to find the kernel."
                )
            ]
        ),
    ),
    "fabric_manager": _Reason(
        errors.CUDA_ERROR,
        "system not yet initialized",
        Words(next_steps=["Have nvidia-fabricmanager started on that node, in the driver's own version."]),
    ),
    "cuda_error": _Reason(
        errors.CUDA_ERROR, r"(?:CUDA|HIP) error: (?:unspecified launch failure|unknown error|the launch timed out)"
    ),
    "bad_index": _Reason(
        errors.CUDA_BUG,
        r"Assertion [`'][^\n]{0,200}(?:[Ii]ndex|n_classes|idx|out of bounds)",
        Words(
            summary="An index was out of range.",
            next_steps=[
                "Check token ids, positions and labels against the sizes of the embeddings and the number of classes.",
                "Rerun with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the line.",
            ],
        ),
    ),
    "device_assert": _Reason(
        errors.CUDA_BUG,
        "device-side assert triggered",
        Words(
            next_steps=["Read the `Assertion ... failed` line that the kernel printed before it.", CUDA_REPORTS_LATE]
        ),
    ),
    "no_such_gpu": _Reason(
        errors.CUDA_BUG,
        r"invalid device ordinal|device >= 0 && device < num_gpus",
        Words(
            summary="It asked for a GPU that it cannot see.",
            next_steps=[
                (
                    "Start no more ranks on a node than CUDA_VISIBLE_DEVICES lists, and choose the device "
                    "by the local rank."
                )
            ],
        ),
    ),
    "wrong_build": _Reason(
        errors.CUDA_BUG,
        r"no kernel image|invalid device function|hipErrorNoBinary|unsupported toolch",
        Words(next_steps=["Install a build of torch, and of each extension, that is compiled for this GPU."]),
    ),
    "old_driver": _Reason(
        errors.CUDA_BUG,
        r"driver version is insufficient|driver on your system is too old",
        Words(next_steps=["Install a build of torch for the CUDA version that `nvidia-smi` shows, or an older one."]),
    ),
    "no_gpu": _Reason(
        errors.CUDA_BUG,
        r"No (?:CUDA|HIP) GPUs are|no CUDA-capable device|no GPUs found|no NVIDIA driver",
        Words(next_steps=["Check that the job was given GPUs: --gres, --gpus, CUDA_VISIBLE_DEVICES."]),
    ),
    "gpu_taken": _Reason(
        errors.CUDA_BUG,
        "busy or unavailable",
        Words(next_steps=["See with `nvidia-smi` whether other processes hold the GPU exclusively.", SET_DEVICE]),
    ),
    "forked_cuda": _Reason(
        errors.CUDA_BUG,
        "re-initialize CUDA in forked|CUDA error: initialization error",
        Words(next_steps=["A forked child cannot use CUDA: keep its tensors on the CPU, or start it by `spawn`."]),
    ),
    "amd_bug": _Reason(
        errors.CUDA_BUG,
        r"Memory access fault by GPU|HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL)",
        Words(
            summary="That is a kernel's bug or a wrong build, and seldom the hardware.",
            next_steps=[
                "Rerun with AMD_SERIALIZE_KERNEL=3 to find the line, and check that torch is built for this GPU."
            ],
        ),
    ),
    "no_shm": _Reason(
        errors.DIED,
        r"unable to (?:write to|open shared memory object|mmap)[^<\n]{0,40}</torch_",
        Words(summary="That is shared memory.", next_steps=[_MORE_SHM]),
    ),
    "host_memory": _Reason(
        errors.OUT_OF_MEMORY,
        r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory|^MemoryError|low on memory",
        Words(
            next_steps=[
                (
                    "That is the host's memory, not the GPU's. Ask for more, or use less: fewer "
                    "DataLoader workers, less offloading, one copy of the model at load time."
                )
            ]
        ),
    ),
    "out_of_memory": _Reason(
        errors.OUT_OF_MEMORY,
        "(?i:out of memory|allocate memory|not enough memory)|MemoryError|ALLOC_FAILED|ERROR_OUT_OF_RESOURCES",
    ),
    "cuda_bug": _Reason(errors.CUDA_BUG, r"(?:CUDA|HIP) error|illegal memory access"),
    "unused_parameters": _Reason(errors.UNUSED_PARAMETERS, "finished reduction"),
    "model_differs": _Reason(comparisons.MODEL_DIFFERS, "DDP expects same model|appears not to match"),
    "size_mismatch": _Reason(comparisons.SIZE_MISMATCH, r"mismatch between collectives|op\.preamble"),
    "local_rank": _Reason(
        errors.DIED,
        r"(?:unrecognized arguments|not used by the|No such option)[^\n]{0,200}local.rank",
        Words(
            next_steps=[
                (
                    "Start it with torchrun and read os.environ['LOCAL_RANK'], or have the script accept both "
                    "--local-rank, which torch 2's launcher passes, and --local_rank."
                )
            ]
        ),
    ),
    "arguments": _Reason(
        errors.DIED,
        r"unrecognized arguments|arguments are required|error: argument -|ambiguous option",
        Words(next_steps=["Correct the command line. The launcher's options go before the script, and its own after."]),
    ),
    "not_launched": _Reason(
        errors.DIED,
        r"environment variable \w{1,20} expected|^KeyError:? '(?:LOCAL_)?RANK'",
        Words(next_steps=["Start the script with torchrun, which sets that variable."]),
    ),
    "not_installed": _Reason(
        errors.DIED,
        r"No module named|can't open file|loading shared libraries|undefined symbol|Could not load library",
        Words(
            next_steps=[
                (
                    "Check that it is installed, in the right version, for the Python that starts the "
                    "job{% if has_ranks or from_logs %}, on every node{% endif %}."
                )
            ]
        ),
    ),
    "disk_full": _Reason(
        errors.DIED,
        "No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        Words(next_steps=["Free some space, or write elsewhere: see `df -h`, the quota, and TMPDIR."]),
    ),
    "network_files": _Reason(
        errors.DIED,
        "Stale file handle|No locks available|Input/output error|endpoint is not connected|support flock",
        Words(
            summary="A network file system does that, as when several nodes change one file.",
            next_steps=[
                (
                    "Keep caches on a local disk (TRITON_CACHE_DIR, TORCH_EXTENSIONS_DIR, HF_DATASETS_CACHE), and let "
                    "one process write each file."
                ),
                "If the file is only read, check the mount, and `dmesg -T` on that node.",
            ],
        ),
    ),
    "open_files": _Reason(
        errors.DIED,
        r"Too many open files|items of ancdata",
        Words(next_steps=["Raise `ulimit -n`, or call torch.multiprocessing.set_sharing_strategy('file_system')."]),
    ),
    "no_threads": _Reason(
        errors.DIED,
        r"can't start new thread|Thread creation failed",
        Words(next_steps=["Raise `ulimit -u` or the container's limit on pids, or lower OMP_NUM_THREADS."]),
    ),
    "fork_with_efa": _Reason(
        errors.DIED,
        r"involving a call to the fork\(\)",
        Words(next_steps=["Set FI_EFA_FORK_SAFE=1, or start DataLoader workers by `spawn`."]),
    ),
    "corrupt_heap": _Reason(
        errors.DIED,
        r"double free|(?:free|malloc|munmap_chunk)\(\):|corrupted (?:size|double)",
        Words(
            summary="Native code has corrupted the process's memory.",
            next_steps=["Set PYTHONFAULTHANDLER=1 to see the line, and rebuild extensions against this torch."],
        ),
    ),
}
WORDS = {name: reason.words for name, reason in _REASONS.items() if reason.words}
"""The words of the reasons, by `Fact.kind`."""
_PATTERNS = {name: loose_pattern(reason.regex) for name, reason in _REASONS.items()}
_KNOWN_TO_THE_JOB = (errors.DIED, errors.OUT_OF_MEMORY)
"""A job's own `raise` says nothing of torch or of a GPU's health. It can say that memory or a disk is full."""
_KNOWN_ONLY_TO_TORCH = (errors.UNUSED_PARAMETERS, comparisons.MODEL_DIFFERS, comparisons.SIZE_MISMATCH)
"""Only torch compares the ranks. A library that uses such words speaks of something else."""

_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) ?([KMG]iB|bytes)"
_GIB_PER_UNIT = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
_CONTEXT_GIB = 3
"""A process holds up to this much that torch's allocator does not know of."""
_PARTS_OF_A_GPU = 5
"""Other processes are worth naming only if they hold more than one such part of the GPU's memory."""


def reason_of(error: Error) -> str:
    """Return the name of the first reason that fits the error, or `NO_KNOWN_REASON`."""
    text = f"{error.type} {error.message}".strip()
    for name, pattern in _PATTERNS.items():
        if pattern.search(text) and _can_tell(error, _REASONS[name].signal):
            return name
    return NO_KNOWN_REASON


def _can_tell(error: Error, signal: SignalType) -> bool:
    """Whether the code that raised an error is in a position to know of such a failure."""
    if is_the_users(error):
        return signal in _KNOWN_TO_THE_JOB
    return signal not in _KNOWN_ONLY_TO_TORCH or is_torchs(error)


def signal_of(error: Error) -> SignalType:
    """Return the failure signal that a rank's own error is."""
    reason = _REASONS.get(reason_of(error))
    return reason.signal if reason else errors.DIED


def is_out_of_memory(error: Error) -> bool:
    """Whether the error says that a GPU or the host ran out of memory."""
    return signal_of(error) is errors.OUT_OF_MEMORY


def reason_in_nccl(error: Error) -> str | None:
    """Return the reason for an error of NCCL, from its class, which torch prints."""
    if re.search("invalid (?:usage|argument)|ncclInvalid", error.message):
        return "nccl_misused"
    if "unhandled cuda error" in error.message:
        return "cuda_in_nccl"
    return None


class SharedMemory(NamedTuple):
    """How much of a full GPU's memory other processes hold."""

    others_gib: float
    total_gib: float


def held_by_others(message: str) -> SharedMemory | None:
    """Return what an out-of-memory message says that other processes hold of the GPU, if that is much."""
    totals = _sizes_gib(message, "total capaci?ty of {}", "{} total capacity")
    if not totals:
        return None
    others_gib = _held_by_others_gib(message, totals[0])
    if others_gib > totals[0] / _PARTS_OF_A_GPU:
        return SharedMemory(others_gib, totals[0])
    return None


def _held_by_others_gib(message: str, total_gib: float) -> float:
    """Torch lists the processes from 2.1 on. Before that, they hold what is neither free nor torch's own."""
    listed = _sizes_gib(message, r"Process \d+ has {}")
    if listed:
        if "this process has" in message:
            return sum(listed)
        # In a container the pids are the host's, and the process does not know its own among them.
        return sum(listed) - max(listed)
    own = _sizes_gib(message, "{} reserved in total", "this process has {}")
    if not own:
        return 0
    free = _sizes_gib(message, "{} free", "{} is free")
    unaccounted_gib = total_gib - own[0] - sum(free[:1])
    return unaccounted_gib if unaccounted_gib > _CONTEXT_GIB else 0


def _sizes_gib(message: str, *forms: str) -> list[float]:
    """Return the sizes that stand in the message in place of the `{}` of any of these patterns."""
    sizes = []
    for form in forms:
        for number, unit in re.findall(form.format(_SIZE), message):
            sizes.append(float(number) * _GIB_PER_UNIT[unit])
    return sizes
