"""The next step for each reason that an error can give: the rows of `knowledge/reasons.py`."""

from whyhang.knowledge.next_steps import NO_WORKERS
from whyhang.knowledge.words import Words

_LATE = "Rerun with CUDA_LAUNCH_BLOCKING=1: CUDA reports errors late, so the line that raised is not the cause."
_MORE_SHM = "Give it more shared memory (`df -h /dev/shm`): --shm-size or --ipc=host in Docker. Or lower num_workers."
_SET_DEVICE = "If they are this job's ranks, call torch.cuda.set_device(local_rank) first, and load with map_location."

WORDS = {
    "died": Words(next_steps=["Fix that error; what the other ranks and the launcher print follows from it."]),
    "because": Words(evidence="It was raised while handling {{ any_event.because }}"),
    # Memory.
    "out_of_memory": Words(
        next_steps=["Use less memory at that line: a smaller batch, or a cap on the longest input."]
    ),
    "gpu_shared": Words(
        summary="Other processes hold {{ number }} of that GPU's {{ total }} GiB.",
        next_steps=["See with `nvidia-smi` whose they are, and end them or use another GPU.", _SET_DEVICE],
    ),
    "host_memory": Words(
        next_steps=[
            (
                "That is the host's memory, not the GPU's. Ask for more, or use less: fewer DataLoader workers, less "
                "offloading, one copy of the model at load time."
            )
        ]
    ),
    "no_shm": Words(summary="That is shared memory.", next_steps=[_MORE_SHM]),
    # Loaders.
    "loader_shm": Words(summary="Shared memory ran out.", next_steps=[_MORE_SHM]),
    "loader_timeout": Words(next_steps=[NO_WORKERS]),
    "loader_died": Words(
        next_steps=[
            NO_WORKERS,
            "Workers are mostly killed for memory: lower num_workers, and check `df -h /dev/shm` and `dmesg`.",
        ]
    ),
    # The program's use of the GPU.
    "cuda_bug": Words(next_steps=[_LATE]),
    "amd_bug": Words(
        summary="That is a kernel's bug or a wrong build, and seldom the hardware.",
        next_steps=["Rerun with AMD_SERIALIZE_KERNEL=3 to find the line, and check that torch is built for this GPU."],
    ),
    "device_assert": Words(
        next_steps=["Read the `Assertion ... failed` line that the kernel printed before it.", _LATE]
    ),
    "bad_index": Words(
        summary="An index was out of range.",
        next_steps=[
            "Check token ids, positions and labels against the sizes of the embeddings and the number of classes.",
            "Rerun with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the line.",
        ],
    ),
    "no_such_gpu": Words(
        summary="It asked for a GPU that it cannot see.",
        next_steps=[
            ("Start no more ranks on a node than CUDA_VISIBLE_DEVICES lists, and choose the device by the local rank.")
        ],
    ),
    "wrong_build": Words(
        next_steps=["Install a build of torch, and of each extension, that is compiled for this GPU."]
    ),
    "old_driver": Words(
        next_steps=["Install a build of torch for the CUDA version that `nvidia-smi` shows, or an older one."]
    ),
    "no_gpu": Words(next_steps=["Check that the job was given GPUs: --gres, --gpus, CUDA_VISIBLE_DEVICES."]),
    "gpu_taken": Words(
        next_steps=["See with `nvidia-smi` whether other processes hold the GPU exclusively.", _SET_DEVICE]
    ),
    "forked_cuda": Words(
        next_steps=["A forked child cannot use CUDA: keep its tensors on the CPU, or start it by `spawn`."]
    ),
    # The GPU itself.
    "cuda_error": Words(
        next_steps=[_LATE, "Look for Xid lines in `dmesg -T`. If it is always the same GPU, suspect that GPU."]
    ),
    "bad_gpu": Words(
        next_steps=[
            (
                "Look in `dmesg -T` for the GPU's own report. Reset that GPU, and if it comes back, take the node "
                "out of service."
            )
        ]
    ),
    "amd_hang": Words(
        next_steps=[
            (
                "Look for amdgpu lines in `dmesg -T`. If it is always the same GPU, suspect that GPU; if not, rerun "
                "with AMD_SERIALIZE_KERNEL=3 to find the kernel."
            )
        ]
    ),
    "fabric_manager": Words(
        next_steps=["Have nvidia-fabricmanager started on that node, in the driver's own version."]
    ),
    # The program and its start.
    "unused_parameters": Words(
        next_steps=[
            ("Some parameters got no gradient: use them all in the loss, or pass find_unused_parameters=True to DDP.")
        ]
    ),
    "local_rank": Words(
        next_steps=[
            (
                "Start it with torchrun and read os.environ['LOCAL_RANK'], or have the script accept both "
                "--local-rank, which torch 2's launcher passes, and --local_rank."
            )
        ]
    ),
    "arguments": Words(
        next_steps=["Correct the command line. The launcher's options go before the script, and its own after."]
    ),
    "not_launched": Words(next_steps=["Start the script with torchrun, which sets that variable."]),
    "not_installed": Words(
        next_steps=[
            ("Check that it is installed, in the right version, for the Python that starts the ranks, on every node.")
        ]
    ),
    "corrupt_heap": Words(
        summary="Native code has corrupted the process's memory.",
        next_steps=["Set PYTHONFAULTHANDLER=1 to see the line, and rebuild extensions against this torch."],
    ),
    # The host.
    "disk_full": Words(next_steps=["Free some space, or write elsewhere: see `df -h`, the quota, and TMPDIR."]),
    "network_files": Words(
        summary="A network file system does that, as when several nodes change one file.",
        next_steps=[
            (
                "Keep caches on a local disk (TRITON_CACHE_DIR, TORCH_EXTENSIONS_DIR, HF_DATASETS_CACHE), and let "
                "one rank write each file."
            ),
            "If the file is only read, check the mount, and `dmesg -T` on that node.",
        ],
    ),
    "open_files": Words(
        next_steps=["Raise `ulimit -n`, or call torch.multiprocessing.set_sharing_strategy('file_system')."]
    ),
    "no_threads": Words(next_steps=["Raise `ulimit -u` or the container's limit on pids, or lower OMP_NUM_THREADS."]),
    "fork_with_efa": Words(next_steps=["Set FI_EFA_FORK_SAFE=1, or start DataLoader workers by `spawn`."]),
}
