"""Made-up logs in which one line gives the reason, on NVIDIA's machines and on others."""

from logs.writers import (
    IN_ALL_REDUCE,
    IN_BACKWARD,
    IN_LOADER,
    MAIN,
    NOISE,
    STEP,
    Case,
    each,
    nccl,
    rank_traceback,
    steps,
    timeout,
    torchrun,
    traceback,
    warn,
)

HARDWARE = ("NCCL_P2P_DISABLE", "out of service", "Reset", "suspect that GPU")
ASSERTION = (
    "../aten/src/ATen/native/cuda/Indexing.cu:1289: indexSelectLargeIndex: block: [9,0,0], thread: [{},0,0]"
    " Assertion `srcIndex < srcSelectDimSize` failed.\n"
)
FULL = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 80.00 MiB. GPU 0 has a total capacity of 40.00 GiB"
    " of which 12.00 MiB is free. {}Of the allocated memory 8.00 GiB is allocated by PyTorch."
)
OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "
FULL_BEFORE_2_1 = (
    "RuntimeError: CUDA out of memory. Tried to allocate 80.00 MiB (GPU 0; 40.00 GiB total capacity; {0} GiB already"
    " allocated; 12.00 MiB free; {0} GiB reserved in total by PyTorch)"
)
NFS = "Jul 12 09:10:01 gpu-a kernel: nfs: server files {}\n"


def _died(error, mentions, cause="rank_died", before="", never=HARDWARE):
    text = before + rank_traceback(1, IN_BACKWARD, error) + torchrun(1, 1, (0, 2))
    return Case(text, "failed", cause, (1,), mentions, never)


def _aborted(line, mentions, cause="rank_died", never=HARDWARE):
    return Case(steps(1, 4) + line + "\n" + torchrun(1, -6, (0, 2)), "failed", cause, (1,), mentions, never)


def _nccl(last, kind="unhandled system error", name="ncclSystemError"):
    error = (
        f"torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, {kind}, NCCL version 2.20.5\n"
        f"{name}: See the log.\nLast error:\n{last}"
    )
    return rank_traceback(1, IN_ALL_REDUCE, error)


def _in_cuda(last):
    return _nccl(last, "unhandled cuda error", "ncclUnhandledCudaError")


REASONS = {
    "the launcher's --local-rank": Case(
        each("fit.py: error: unrecognized arguments: --local-rank={}\n".format, (0, 1)) + torchrun(0, 2, box=False),
        "failed",
        "rank_died",
        (),
        "LOCAL_RANK",
    ),
    "a missing argument": Case(
        "fit.py: error: the following arguments are required: --data\n", "failed", "rank_died", (), "required: --data"
    ),
    "a missing script": Case(
        "/env/bin/python: can't open file 'fit.py': [Errno 2] No such file\n" + torchrun(0, 2, box=False),
        "failed",
        "rank_died",
        (),
        "on every node",
    ),
    "a kernel's assertion": _died(
        "RuntimeError: CUDA error: device-side assert triggered",
        "srcIndex < src",
        before=each(ASSERTION.format, (0, 1)),
    ),
    "an assertion that quotes": _died(
        "RuntimeError: CUDA error: device-side assert triggered",
        "contains `nan`",
        before="Compare.cu:110: block: [0,0,0] Assertion `tensor contains `nan` or less than 0` failed.\n",
    ),
    "an assertion that is outlived": Case(ASSERTION.format(0) + steps(1, 9) + "Training finished\n", "healthy"),
    "Python's assertion is no kernel's": _died("AssertionError: bad index", "Fix that error", never=("token ids",)),
    "torch's boilerplate is no assertion": _died(
        "RuntimeError: CUDA error: an illegal memory access was encountered\nCompile with `TORCH_USE_CUDA_DSA` to"
        " enable device-side assertions.",
        "LAUNCH_BLOCKING",
        never=(*HARDWARE, "that the kernel printed"),
    ),
    "others on the GPU": _died(
        FULL.format(each("Process 80{} has 10.00 GiB memory in use. ".format, (0, 2, 3)) + OWN.format("9.98")),
        "Other processes hold 30 of that GPU's 40 GiB",
        never=("smaller batch",),
    ),
    "alone on the GPU": _died(FULL.format(OWN.format("39.98")), "smaller batch", never=("other processes",)),
    "alone on the GPU, in a container": _died(
        FULL.format("Process 41234 has 39.98 GiB memory in use. "), "smaller batch", never=("other processes",)
    ),
    "others on the GPU, before 2.1": _died(FULL_BEFORE_2_1.format("5.00"), "Other processes hold 35"),
    "alone on the GPU, before 2.1": _died(FULL_BEFORE_2_1.format("38.00"), "smaller batch", never=("other processes",)),
    "too many ranks": _died("RuntimeError: CUDA error: invalid device ordinal", "CUDA_VISIBLE_DEVICES"),
    "the wrong build": _died("RuntimeError: CUDA error: no kernel image is available for execution", "compiled for"),
    "a GPU in use": _died("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusively"),
    "a cuBLAS call": _died("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling", "LAUNCH_BLOCKING"),
    "bad memory": _died(
        "RuntimeError: CUDA error: uncorrectable ECC error encountered", "out of service", "gpu_fault", never=()
    ),
    "an uncaught C++ error": _aborted(
        "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc", "host's memory"
    ),
    "a corrupt heap": _aborted("double free or corruption (!prev)", "rebuild extensions"),
    "the error behind an error": Case(
        rank_traceback(1, [STEP], "KeyError: 'label'")
        + "[rank1]: The above exception was the direct cause of the following exception:\n"
        + rank_traceback(1, [MAIN, STEP], "ValueError: the step failed"),
        "failed",
        "rank_died",
        (1,),
        "KeyError: 'label'",
    ),
    "an error that is not called one": _died("subprocess.TimeoutExpired: Command 'ffmpeg' timed out", "ffmpeg"),
    "a traceback that is cut off": Case(
        steps(1, 4) + traceback(IN_BACKWARD, ""), "failed", "rank_died", (), "cut off", confidence="possible"
    ),
    "a port that is taken, in three lines": Case(
        "[W socket.cpp:464] [c10d] The server socket has failed to bind to 0.0.0.0:29500 (errno: 98 - Address already"
        " in use).\n[E socket.cpp:500] [c10d] The server socket has failed to listen on any local network address.\n",
        "failed",
        "rendezvous",
        (),
        "29500",
    ),
    "NCCL's error, from its watchdog": Case(
        "  what():  NCCL error: unhandled system error, NCCL version 2.14.3\n", "failed", "transport", (), "NCCL_DEBUG"
    ),
    "an extension's lock, perhaps": Case(
        NOISE + "Using /home/ann/.cache/torch_extensions as PyTorch extensions root...\n",
        "unknown",
        "blocked_io",
        (),
        "`lock` files",
    ),
    "the shell's word": Case(
        steps(1, 4) + "run.sh: line 9:  4410 Killed                  python fit.py\n", "failed", "rank_died", (), "OOM"
    ),
    "NCCL's last error": Case(_nccl("Proxy Call to rank 1 failed (Setup)"), "failed", "transport", (), "Proxy Call"),
    "no last error": Case(
        _nccl("") + torchrun(1, 1, (0,)), "failed", "transport", (), "NCCL_DEBUG=INFO", ("last warning",)
    ),
    "NCCL misused": Case(
        _nccl("", "invalid usage", "ncclInvalidUsage"), "failed", "rank_died", (), "set_device", HARDWARE
    ),
    "no room for NCCL": Case(
        _in_cuda("Cuda failure 2 'out of memory'"), "failed", "rank_died", (), "outside torch's cache", HARDWARE
    ),
    "NCCL meets a kernel's bug": Case(
        _in_cuda("Cuda failure 'an illegal memory access was encountered'"),
        "failed",
        "rank_died",
        (),
        "LAUNCH_BLOCKING",
        HARDWARE,
    ),
    "no peer access": Case(
        _in_cuda("Cuda failure 217 'peer access is not supported between these two devices'"),
        "failed",
        "transport",
        (),
        "NCCL_P2P_DISABLE",
    ),
}

MACHINES = {
    "ROCm: a kernel's bug": _aborted(
        "Memory access fault by GPU node-3 (Agent handle: 0x55d0) on address 0x7f00. Reason: Unknown.", "AMD_SERIALIZE"
    ),
    "ROCm: the wrong build": _died("RuntimeError: HIP error: invalid device function", "compiled for"),
    "ROCm: a hung GPU": _aborted(
        "HW Exception by GPU node-2 (Agent handle: 0x55d0) reason :GPU Hang", "amdgpu", "gpu_fault", ()
    ),
    "ROCm: a reset": Case(
        each(timeout, (0, 1)) + "[ 811.1] amdgpu 0000:03:00.0: amdgpu: GPU reset begin!\n",
        "hung",
        "gpu_fault",
        (),
        "03:00.0",
    ),
    "RCCL: no IPC": Case(
        warn(1, "hipIpcGetMemHandle failed : invalid argument") + _in_cuda("Cuda failure 'invalid argument'"),
        "failed",
        "transport",
        (),
        "HSA_ENABLE_IPC_MODE_LEGACY",
    ),
    "RCCL: a setting, and a hang": Case(
        warn(0, 'Missing "iommu=pt" from kernel command line') + each(timeout, (0, 1)),
        "hung",
        "unknown",
        (),
        "iommu=pt",
    ),
    "RCCL: a setting, and no hang": Case(
        warn(0, 'Missing "iommu=pt" from kernel command line') + steps(1, 9) + "Training finished\n", "healthy"
    ),
    "EFA: a failed request": Case(
        _nccl("NET/OFI Request 0x7f10 completed with error. RC: 5. Error: 13 (Unresponsive receiver)"),
        "failed",
        "transport",
        (),
        "security group",
    ),
    "EFA: not there": Case(
        warn(0, "NET/OFI aws-ofi-nccl initialization failed") + nccl(0, "NCCL INFO NET/Socket : Using [0]eth0") + NOISE,
        "unknown",
        "unknown",
        (),
        "initialised without an error",
    ),
    "InfiniBand: locked memory": Case(
        _nccl("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"), "failed", "transport", (), "ulimit"
    ),
    "InfiniBand: a low limit, and a bare error": Case(
        "libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.\n" + _nccl(""), "failed", "transport", (), "ulimit -l"
    ),
    "Ray: the host's memory": _died(
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.", "host's memory"
    ),
    "shared memory of a loader": Case(
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).\n"
        + traceback(IN_LOADER, "RuntimeError: DataLoader worker (pid(s) 812) exited unexpectedly"),
        "failed",
        "dataloader",
        (),
        "--shm-size",
    ),
    "shared memory of a tensor": _died(
        "RuntimeError: unable to write to file </torch_812_3>: No space left on device (28)", "--shm-size"
    ),
    "a full disk": _died("OSError: [Errno 28] No space left on device", "quota", never=("--shm-size",)),
    "NFS: a stale handle": _died("OSError: [Errno 116] Stale file handle", "local disk"),
    "NFS: a silent server": Case(
        each(timeout, (0, 1)) + NFS.format("not responding, still trying"), "hung", "blocked_io", (), "server files"
    ),
    "NFS: a server that came back": Case(
        each(timeout, (0, 1, 3)) + NFS.format("not responding, still trying") + NFS.format("OK"),
        "hung",
        "rank_stuck",
        (2,),
        "never arrived",
    ),
}

CASES = REASONS | MACHINES
