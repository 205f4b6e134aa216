"""Made-up logs of failed starts, dead ranks, stacks, sick machines and healthy jobs."""

from logs.writers import (
    C10D,
    IN_ALL_REDUCE,
    IN_BACKWARD,
    IN_LOADER,
    MAIN,
    OUT_OF_MEMORY,
    PEER_GONE,
    SITE,
    STDLIB,
    STEP,
    Case,
    calls,
    each,
    faulthandler,
    init,
    labelled,
    nccl,
    nvidia_smi,
    py_spy,
    rank_traceback,
    steps,
    store_wait,
    timeout,
    torchrun,
    traceback,
    warn,
)

IN_INIT = [MAIN, (C10D, 900, "init_process_group"), (SITE + "torch/distributed/rendezvous.py", 170, "_create_store")]
IN_SPAWN = [MAIN, (SITE + "torch/multiprocessing/spawn.py", 110, "join"), (STDLIB + "selectors.py", 416, "select")]
IN_LAUNCH = [(SITE + "torch/distributed/launch.py", 256, "main"), (STDLIB + "subprocess.py", 1200, "wait")]
IN_BARRIER = [MAIN, ("/proj/fit.py", 70, "fit"), (C10D, 3000, "barrier")]
IN_SAVE = [MAIN, ("/proj/fit.py", 66, "fit"), ("/proj/upload.py", 12, "push")]
IN_REPLICAS = [MAIN, STEP, (SITE + "torch/nn/parallel/parallel_apply.py", 78, "parallel_apply")]
IN_JOIN = [(STDLIB + "threading.py", 1096, "join"), (STDLIB + "threading.py", 1116, "_wait_for_tstate_lock")]
IN_EXIT = [(STDLIB + "threading.py", 1567, "_shutdown")]
GAI = "[W socket.cpp:601] [c10d] The IPv6 network addresses of (gpu-a, 29500) cannot be retrieved (gai error: -2 - Name"
GAI += " or service not known).\n"
NOISE = (
    "[W socket.cpp:426] [c10d] The server socket cannot be initialized on [::]:29500 (errno: 97 - Address family).\n"
    "[W reducer.cpp:1300] Warning: find_unused_parameters=True was specified in DDP constructor\n"
    + warn(0, "Failed to open libibverbs.so[.1]")
    + nccl(0, "NCCL INFO misc/socket.cc:47 -> 2")
    + each(init, (0, 1), 2)
)
DEEPSPEED = "[2025-07-12 09:31:00,100] [INFO] [launch.py:428:sigkill_handler] "
XID = "Jul 12 09:30:01 gpu-a kernel: NVRM: Xid (PCI:0000:44:00): {}, pid=811, name=python, Ch 00000008\n"
PS = (
    "USER  PID %CPU %MEM    VSZ   RSS TTY  STAT START   TIME COMMAND\nann   811  0.0  2.1 900100 80100 pts/1  {}  09:00"
)
PS += "   3:10 python fit.py\n"
CANCELLED = "slurmstepd: error: *** JOB 12 ON gpu-a CANCELLED AT 2025-07-12T{} DUE TO TIME LIMIT ***\n"
DONE = "Training finished\n"


def _store_error(message):
    return traceback(IN_INIT, f"torch.distributed.DistStoreError: {message}")


def _ras(ahead, behind):
    size = ahead + len(behind)
    return (
        f"Group Comms Nodes Ranks Ranks Ranks Status Errors\n0 1 1 {size} {size} {size} RUNNING MISMATCH\n"
        f"#0-0 (ab12) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
        f"  {ahead} ranks have launched up to operation 31\n  {len(behind)} ranks have launched up to operation 30\n"
    ) + "".join(f"  Rank {r} -- GPU {r} managed by process {800 + r} on node 192.0.2.4\n" for r in behind)


def _dumps(*stacks):
    return "".join(py_spy(800 + rank, stack, f"--local_rank={rank}") for rank, stack in enumerate(stacks))


START_UP = {
    "no network": Case(traceback(IN_INIT, "RuntimeError: Network is unreachable"), "failed", "rendezvous"),
    "too few at the store": Case(store_wait(0, 8, 1) * 3, "hung", "rendezvous", (), "1 of 8"),
    "all but one at the store": Case(each(store_wait, (0, 1, 3), 4, 3), "hung", "rendezvous", (2,)),
    "too many at the store": Case(store_wait(0, 4, 8) * 3, "hung", "rendezvous", (), "stale"),
    "too few clients": Case(
        _store_error("Timed out after 901 seconds waiting for clients. 1/3 clients joined."),
        "hung",
        "rendezvous",
        (),
        "1/3",
    ),
    "no server": Case(
        _store_error("The client socket has timed out after 900s while trying to connect to (gpu-a, 29500)."),
        "hung",
        "rendezvous",
        (),
        "29500",
    ),
    "an unknown name": Case(GAI * 4, "hung", "rendezvous", (), "Name or service not known"),
    "a port in use": Case(traceback(IN_INIT, "RuntimeError: Address already in use"), "failed", "rendezvous"),
    "one member of two": Case(
        "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2\n", "hung", "rendezvous", (), "srun"
    ),
    "interrupted at start-up": Case(traceback(IN_INIT, "KeyboardInterrupt"), "hung", "rendezvous", (), "MASTER_ADDR"),
    "no unique id": Case(
        rank_traceback(
            3,
            IN_BARRIER,
            "torch.distributed.DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from"
            " [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
        ),
        "hung",
        "rendezvous",
    ),
}
NCCL = {
    "a Docker bridge": Case(
        warn(0, "Connect to 172.17.0.1<4100> failed : Connection refused"), "failed", "transport", (), "docker0"
    ),
    "no shared memory": Case(
        warn(0, "Call to posix_fallocate failed : No space left on device")
        + traceback(IN_BARRIER, "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:825, unhandled system error"),
        "failed",
        "transport",
        (),
        "shm-size",
    ),
    "an old completion error": Case(
        warn(0, "NET/IB : Got completion with error 12, opcode 1, len 0, vendor err 129"),
        "failed",
        "transport",
        (),
        "129",
    ),
    "a port error is the writer's": Case(
        init(5, 8) + warn(5, "NET/IB : mlx5_0:1 Got async event : port error"), "failed", "transport", (5,), "gpu-a"
    ),
    "initialised, then nothing": Case(NOISE, "unknown", "unknown"),
    "one never initialises": Case(each(init, (0, 1, 3), 4, "Init START"), "unknown", "unknown", (), "rank 2"),
    "calls of another size": Case(
        each(init, range(3), 3) + each(calls, (0, 2), [8, 8, 8]) + calls(1, [8, 8, 3]),
        "hung",
        "collective_mismatch",
        (1,),
        "count 3",
    ),
    "calls that agree": Case(each(init, range(3), 3) + each(calls, range(3), [8, 4]), "unknown", "unknown"),
}
NCCL |= {
    "calls with no start-up lines": Case(
        each(calls, (0, 2), [8, 8, 8]) + calls(1, [8, 8, 3]), "hung", "collective_mismatch", (), "process 801"
    ),
    "one is a call behind": Case(
        each(init, range(3), 3) + each(calls, (0, 2), [8, 8, 8]) + calls(1, [8, 8]), "unknown", "rank_stuck", (1,)
    ),
    "no route": Case(
        warn(0, "socketPollConnect: Connect to 192.0.2.4<4100> returned 113(No route to host) errno 115"),
        "failed",
        "transport",
        (),
        "No route",
    ),
    "retries, then nothing": Case(
        nccl(0, "NCCL INFO Call to connect returned Connection refused, retrying") * 3, "hung", "transport"
    ),
    "retries that succeed": Case(
        nccl(0, "NCCL INFO Call to connect returned Connection refused, retrying") + NOISE + steps(1, 9) + DONE,
        "healthy",
    ),
    "a rank twice": Case(warn(0, "Bootstrap Root : rank 1 of 8 ranks has already checked in"), "failed", "rendezvous"),
    "only the first lines": Case(nccl(0, "NCCL INFO Bootstrap : Using eth0:192.0.2.4<0>"), "unknown", "unknown"),
    "a screenshot's letters": Case(
        init(5, 8).replace("nccl", "ncc1").replace("nranks", "nranlks")
        + warn(5, "NET/IB : Got async event : port error"),
        "failed",
        "transport",
        (5,),
    ),
    "a warning from a late buffer": Case(
        timeout(1)
        + nccl(1, "NCCL INFO Bootstrap : Using eth0:192.0.2.4<0>")
        + warn(1, "Connect to 172.17.0.1<4100> failed : Connection timed out"),
        "hung",
        "transport",
    ),
    "RAS finds one rank behind": Case(_ras(3, [1]), "hung", "rank_stuck", (1,)),
    "RAS catches a running job": Case(_ras(6, [0, 3]), "unknown", "rank_stuck", (0, 3)),
}
ENDINGS = {
    "a closed terminal": Case(
        steps(1, 5) + "WARNING:torch.distributed.elastic.agent.server.api:Received 1 death signal, shutting down\n",
        "failed",
        "unknown",
        (),
        "tmux",
    ),
    "cancelled after the end": Case(steps(1, 5) + DONE + CANCELLED.format("17:00:00"), "hung", "exit_hang"),
    "the end of an epoch is not the end": Case(steps(1, 5) + "Epoch 3 training finished\n", "unknown", "unknown"),
    "a download is no peer": Case(
        rank_traceback(1, [MAIN, (SITE + "requests/models.py", 8, "read")], "OSError: Connection reset by peer"),
        "failed",
        "rank_died",
        (1,),
    ),
    "accelerate, through rich": Case(
        "[09:31:00] WARNING  Sending process 800 closing signal SIGTERM          api.py:698\n"
        "           ERROR    failed (exitcode: -9) local_rank: 1 (pid:           api.py:672\n"
        "                    801) of binary: /env/python\n"
        "╭───────────── Traceback (most recent call last) ─────────────╮\n"
        "│ /env/lib/python3.10/site-packages/torch/distributed/launche │\n"
        "│ r/api.py:246 in launch_agent                                │\n"
        "│ ❱ 246 │   │   raise ChildFailedError(                       │\n"
        "╰─────────────────────────────────────────────────────────────╯\nChildFailedError: \n",
        "failed",
        "rank_died",
        (),
        "Local rank 1",
    ),
    "killed on the second node": Case(torchrun(1, -9, (0, 2, 3), 4), "failed", "rank_died", (5,), "memory"),
    "killed, with a local rank only": Case(init(9, 16) + torchrun(3, -9, box=False), "failed", "rank_died"),
    "a segmentation fault": Case(torchrun(2, -11, (0, 1)), "failed", "rank_died", (2,), "SIGSEGV"),
    "an abort without its reason": Case(torchrun(0, -6, (1, 2)), "failed", "unknown", (), "victim"),
    "an error and its echoes": Case(
        each(rank_traceback, (0,), IN_ALL_REDUCE, PEER_GONE)
        + rank_traceback(1, [MAIN, STEP], "ValueError: no labels")
        + torchrun(0, 1, (1, 2)),
        "failed",
        "rank_died",
        (1,),
        "no labels",
    ),
    "out of memory": Case(
        rank_traceback(3, IN_BACKWARD, f"torch.OutOfMemoryError: {OUT_OF_MEMORY}") + torchrun(3, 1, (0, 1, 2)),
        "failed",
        "rank_died",
        (3,),
        "out of memory",
    ),
    "the same error everywhere": Case(
        each(rank_traceback, (0, 1), [MAIN], "ImportError: no apex") + torchrun(0, 1, (1,)), "failed", "rank_died"
    ),
    "a survivor": Case(rank_traceback(0, IN_ALL_REDUCE, PEER_GONE), "failed", "rank_died", (), "192.0.2.4"),
    "a survivor is the root cause": Case(
        traceback(IN_ALL_REDUCE, PEER_GONE) + torchrun(0, 1, (1, 2, 3)), "failed", "rank_died"
    ),
    "deepspeed's command is not the failed one": Case(
        "".join(f"{DEEPSPEED}Killing subprocess {pid}\n" for pid in (800, 801))
        + f"{DEEPSPEED}['python', '-u', 'fit.py', '--local_rank=1'] exits with return code = -9\n",
        "failed",
        "rank_died",
        (),
        "SIGKILL",
    ),
    "nor is the old launcher's": Case(
        traceback(
            IN_LAUNCH,
            "subprocess.CalledProcessError: Command '['python', 'fit.py', '--local_rank=3']' died with"
            " <Signals.SIGKILL: 9>.",
        ),
        "failed",
        "rank_died",
    ),
    "mpirun": Case(
        "mpirun noticed that process rank 6 with PID 0 on node gpu-b exited on signal 9 (Killed).\n",
        "failed",
        "rank_died",
        (6,),
    ),
    "slurm, out of memory": Case(
        "slurmstepd: error: Detected 1 oom_kill event in StepId=12.0.\nsrun: error: gpu-b: task 1: Out Of Memory\n",
        "failed",
        "rank_died",
        (),
        "memory",
    ),
    "out of time while training": Case(
        labelled("2025-07-12 09:59:50 ", steps(1, 5)) + CANCELLED.format("10:00:00"), "failed", "unknown", (), "--time"
    ),
    "out of time, long silent": Case(
        labelled("2025-07-12 09:59:50 ", steps(1, 5)) + CANCELLED.format("17:00:00"), "hung", "unknown"
    ),
    "a loader worker is killed": Case(
        rank_traceback(1, IN_LOADER, "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed."),
        "failed",
        "dataloader",
        (1,),
    ),
    "no end after training": Case(steps(1, 5) + DONE + py_spy(800, IN_EXIT), "hung", "exit_hang"),
}
STACKS = {
    "headers merged above one stack": Case(
        "".join(f"Process {800 + rank}: python fit.py --local_rank={rank}\n" for rank in (0, 3))
        + py_spy(801, IN_BACKWARD, "--local_rank=1")
        + py_spy(802, IN_LOADER, "--local_rank=2"),
        "hung",
        "dataloader",
        (2,),
        "ranks 0,1,3",
    ),
    "hexadecimal threads with no headers": Case(
        "".join(
            py_spy(800, stack).split("\n\n")[1].replace("Thread 800", f"Thread 0x7F4{n}A700")
            for n, stack in enumerate((IN_BARRIER, IN_SAVE, IN_BARRIER))
        ),
        "hung",
        "rank_stuck",
        (),
        "upload.py:12",
    ),
    "a lock of logging": Case(
        py_spy(800, [MAIN, (STDLIB + "logging/__init__.py", 9, "acquire")]), "hung", "lock_deadlock"
    ),
    "a second Ctrl-C": Case(
        traceback(IN_SPAWN, "KeyboardInterrupt") + traceback(IN_EXIT, "KeyboardInterrupt"), "unknown", "unknown"
    ),
    "Ctrl-C at the exit": Case(
        "Exception ignored in: <module 'threading'>\n" + traceback(IN_EXIT, "KeyboardInterrupt:"), "hung", "exit_hang"
    ),
    "workers that die of Ctrl-C": Case(
        traceback(IN_BACKWARD, "KeyboardInterrupt")
        + "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly\n",
        "hung",
        "unknown",
    ),
    "dumps under headings": Case(
        "".join(f"Rank {4 + n}:\n{py_spy(800 + n, at)}" for n, at in enumerate((IN_BACKWARD, IN_LOADER, IN_BACKWARD))),
        "hung",
        "dataloader",
        (5,),
    ),
    "Ctrl-C in the launcher": Case(traceback(IN_LAUNCH, "KeyboardInterrupt"), "unknown", "unknown", (), "launcher"),
    "Ctrl-C in spawn": Case("^C" + traceback(IN_SPAWN, "KeyboardInterrupt"), "unknown", "unknown", (), "launcher"),
    "Ctrl-C in the loader": Case(traceback(IN_LOADER, "KeyboardInterrupt"), "hung", "dataloader", (), "num_workers"),
    "Ctrl-C in DataParallel": Case(
        traceback(IN_REPLICAS + IN_JOIN, "KeyboardInterrupt"), "hung", "unknown", (), "parallel_apply"
    ),
    "Ctrl-C at work": Case(steps(1, 5) + traceback([MAIN, STEP], "KeyboardInterrupt"), "unknown", "unknown"),
    "one in its loader": Case(_dumps(IN_BACKWARD, IN_LOADER, IN_BACKWARD), "hung", "dataloader", (1,)),
    "one in its own code": Case(_dumps(IN_SAVE, IN_BARRIER, IN_BARRIER), "hung", "rank_stuck", (0,), "upload.py:12"),
    "waiters on a line that syncs": Case(
        _dumps([MAIN, STEP], [MAIN, STEP], IN_SAVE, [MAIN, STEP]), "hung", "rank_stuck", (2,)
    ),
    "one in another collective": Case(
        _dumps(IN_ALL_REDUCE, IN_ALL_REDUCE, IN_BARRIER), "hung", "collective_mismatch", (2,), "barrier"
    ),
    "two in different collectives": Case(
        py_spy(800, IN_BARRIER) + py_spy(801, IN_ALL_REDUCE), "hung", "collective_mismatch"
    ),
    "all in one collective": Case(faulthandler(IN_ALL_REDUCE) * 2, "hung", "transport", (), "fit.py:52"),
    "a crash in native code": Case(
        labelled("[rank1]: ", faulthandler([MAIN, STEP], "Fatal Python error: Segmentation fault")),
        "failed",
        "rank_died",
        (1,),
    ),
}
MACHINE = {
    "NCCL says whose GPU it is": Case(
        init(0, 2) + init(1, 2).replace("busId 3000", "busId 44000") + timeout(0) + XID.format(79),
        "hung",
        "gpu_fault",
        (1,),
    ),
    "the same bus id on another host": Case(
        init(1, 2).replace("busId 3000", "busId 44000") + XID.format(79).replace("gpu-a", "gpu-b"),
        "failed",
        "gpu_fault",
    ),
    "off the bus": Case(timeout(0) + XID.format(79), "hung", "gpu_fault", (), "44:00"),
    "off the bus, with no Xid": Case(
        "[ 81.2] NVRM: The NVIDIA GPU 0000:29:00.0\n[ 81.2] NVRM: (PCI ID: 10de:26b5) installed in this system has\n"
        "[ 81.2] NVRM: fallen off the bus and is not responding to commands.\n",
        "failed",
        "gpu_fault",
        (),
        "29:00",
    ),
    "a remapped row": Case(XID.format(63) + steps(1, 5) + DONE, "healthy"),
    "a page fault of a disk": Case(
        "[ 9.1] ahci 0000:02:00.1: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000e]\n" + NOISE, "unknown", "unknown"
    ),
    "a page fault of a GPU's bus id": Case(
        "[ 9.1] AMD-Vi: Event logged [IO_PAGE_FAULT device=04:00.0 domain=0x000e]\n" + nvidia_smi((100, 70), (100, 70)),
        "hung",
        "transport",
        (),
        "IOMMU",
    ),
    "one idle GPU": Case(nvidia_smi((100, 70), (0, 50), (100, 75)), "unknown", "rank_stuck", (), "GPU 1"),
    "one idle GPU, with no rules": Case(
        nvidia_smi((100, 70), (100, 75), (0, 50)).replace("|", ""), "unknown", "rank_stuck", (), "GPU 2"
    ),
    "busy GPUs": Case(nvidia_smi((100, 280), (99, 290)), "unknown", "unknown"),
    "blocked in the kernel": Case(
        "[ 900.1] INFO: task python:811 blocked for more than 120 seconds.\n" + PS.format("Dl"), "hung", "blocked_io"
    ),
    "suspended": Case(PS.format("Tl"), "hung", "rank_stopped", (), "811"),
    "collect_env alone": Case("PyTorch version: 2.6.0+cu124\nIs debug build: False\n", "unknown", "unknown"),
}
HEALTHY = {
    "a logger's thread fails": Case(
        steps(1, 5) + traceback([(SITE + "wandb/sdk/sender.py", 3, "send")], "BrokenPipeError: Broken pipe") + DONE,
        "healthy",
    ),
    "noise, then training": Case(NOISE + steps(1, 9) + DONE, "healthy"),
    "an unknown name, then training": Case(GAI + steps(1, 9) + DONE, "healthy"),
    "a wait at the store that ends": Case(
        store_wait(0, 2, 1)
        + "Rank 0: Completed store-based barrier for key:store_based_barrier_key:1 with 2 nodes.\n"
        + steps(1, 9),
        "healthy",
    ),
    "out of memory, then training": Case(f"[rank1]: skipping: {OUT_OF_MEMORY}\n" + steps(1, 9) + DONE, "healthy"),
    "a caught error, then training": Case(traceback([STEP], "OSError: bad image") + steps(1, 9) + DONE, "healthy"),
    "a slow rank under Horovod": Case("Stalled ops: a [missing ranks: 1]\n" + steps(1, 9) + DONE, "healthy"),
    "a dump on a timer, then training": Case(faulthandler(IN_BARRIER) + steps(1, 9) + DONE, "healthy"),
    "a restart that trains": Case(
        timeout(1) + "[default] Worker group FAILED. 2/3 attempts left; will restart worker group\n" + steps(1, 9)
        + DONE,
        "healthy",
    ),
    "torn down in order": Case(
        NOISE + nccl(0, "NCCL INFO [Service thread] Connection closed by localRank 0")
        + each(init, (0, 1), 2, "Destroy COMPLETE"),
        "healthy",
    ),
    "an error of a helper at exit": Case(
        steps(1, 9) + DONE + "Exception ignored in: <function Writer.__del__>\n"
        + traceback([("/proj/log.py", 9, "__del__")], "AttributeError: close"),
        "healthy",
    ),
    "settings that name time-outs": Case(
        "ddp_timeout=1800, TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: 600, watchdog enabled\n" + steps(1, 9) + DONE, "healthy"
    ),
    "training until the log ends": Case(NOISE + steps(1, 9), "unknown", "unknown", (), "advances"),
}  # fmt: skip
CASES = START_UP | NCCL | ENDINGS | STACKS | MACHINE | HEALTHY
