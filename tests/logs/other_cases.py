"""Made-up logs of dead ranks, stacks, sick machines and healthy jobs."""

from logs.writers import (
    DONE,
    GAI,
    IN_ALL_REDUCE,
    IN_BACKWARD,
    IN_BARRIER,
    IN_LOADER,
    MAIN,
    NOISE,
    OUT_OF_MEMORY,
    PEER_GONE,
    SITE,
    STDLIB,
    STEP,
    Case,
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
)

IN_SPAWN = [MAIN, (SITE + "torch/multiprocessing/spawn.py", 110, "join"), (STDLIB + "selectors.py", 416, "select")]
IN_LAUNCH = [(SITE + "torch/distributed/launch.py", 256, "main"), (STDLIB + "subprocess.py", 1200, "wait")]
IN_SAVE = [MAIN, ("/proj/fit.py", 66, "fit"), ("/proj/upload.py", 12, "push")]
IN_REPLICAS = [MAIN, STEP, (SITE + "torch/nn/parallel/parallel_apply.py", 78, "parallel_apply")]
IN_JOIN = [(STDLIB + "threading.py", 1096, "join"), (STDLIB + "threading.py", 1116, "_wait_for_tstate_lock")]
IN_EXIT = [(STDLIB + "threading.py", 1567, "_shutdown")]
DEEPSPEED = "[2025-07-12 09:31:00,100] [INFO] [launch.py:428:sigkill_handler] "
XID = "Jul 12 09:30:01 gpu-a kernel: NVRM: Xid (PCI:0000:44:00): {}, pid=811, name=python, Ch 00000008\n"
PS = (
    "USER  PID %CPU %MEM    VSZ   RSS TTY  STAT START   TIME COMMAND\nann   811  0.0  2.1 900100 80100 pts/1  {}  09:00"
)
PS += "   3:10 python fit.py\n"
CANCELLED = "slurmstepd: error: *** JOB 12 ON gpu-a CANCELLED AT 2025-07-12T{} DUE TO TIME LIMIT ***\n"


def _dumps(*stacks):
    return "".join(py_spy(800 + rank, stack, f"--local_rank={rank}") for rank, stack in enumerate(stacks))


ENDINGS = {
    "a closed terminal": Case(
        steps(1, 5) + "WARNING:torch.distributed.elastic.agent.server.api:Received 1 death signal, shutting down\n",
        "failed",
        "unknown",
        (),
        "tmux",
    ),
    "cancelled after the end": Case(
        steps(1, 5) + DONE + CANCELLED.format("17:00:00"), "hung", "exit_hang", (), "kept it from exiting"
    ),
    "the end of an epoch is not the end": Case(
        steps(1, 5) + "Epoch 3 training finished\n", "unknown", "unknown", (), "advances until its log ends"
    ),
    "a download is no peer": Case(
        rank_traceback(1, [MAIN, (SITE + "requests/models.py", 8, "read")], "OSError: Connection reset by peer"),
        "failed",
        "rank_died",
        (1,),
        "Connection reset by peer",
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
    "killed, with a local rank only": Case(
        init(9, 16) + torchrun(3, -9, box=False), "failed", "rank_died", (), "SIGKILL"
    ),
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
        each(rank_traceback, (0, 1), [MAIN], "ImportError: no apex") + torchrun(0, 1, (1,)),
        "failed",
        "rank_died",
        (),
        "no one rank is to blame",
    ),
    "a survivor": Case(rank_traceback(0, IN_ALL_REDUCE, PEER_GONE), "failed", "rank_died", (), "192.0.2.4"),
    "a survivor is the root cause": Case(
        traceback(IN_ALL_REDUCE, PEER_GONE) + torchrun(0, 1, (1, 2, 3)),
        "failed",
        "rank_died",
        (),
        "lost the connection",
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
        (),
        "SIGKILL",
    ),
    "mpirun": Case(
        "mpirun noticed that process rank 6 with PID 0 on node gpu-b exited on signal 9 (Killed).\n",
        "failed",
        "rank_died",
        (6,),
        "SIGKILL",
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
        labelled("2025-07-12 09:59:50 ", steps(1, 5)) + CANCELLED.format("17:00:00"),
        "hung",
        "unknown",
        (),
        "after its last progress",
    ),
    "a loader worker is killed": Case(
        rank_traceback(1, IN_LOADER, "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed."),
        "failed",
        "dataloader",
        (1,),
        "worker of rank 1 died",
    ),
    "no end after training": Case(steps(1, 5) + DONE + py_spy(800, IN_EXIT), "hung", "exit_hang", (), "cannot exit"),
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
        py_spy(800, [MAIN, (STDLIB + "logging/__init__.py", 9, "acquire")]),
        "hung",
        "lock_deadlock",
        (),
        "lock of the logging module",
    ),
    "a second Ctrl-C": Case(
        traceback(IN_SPAWN, "KeyboardInterrupt") + traceback(IN_EXIT, "KeyboardInterrupt"),
        "unknown",
        "unknown",
        (),
        "launcher was interrupted",
    ),
    "Ctrl-C at the exit": Case(
        "Exception ignored in: <module 'threading'>\n" + traceback(IN_EXIT, "KeyboardInterrupt:"),
        "hung",
        "exit_hang",
        (),
        "cannot exit",
    ),
    "workers that die of Ctrl-C": Case(
        traceback(IN_BACKWARD, "KeyboardInterrupt")
        + "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly\n",
        "hung",
        "unknown",
        (),
        "probably waiting for a peer",
    ),
    "dumps under headings": Case(
        "".join(f"Rank {4 + n}:\n{py_spy(800 + n, at)}" for n, at in enumerate((IN_BACKWARD, IN_LOADER, IN_BACKWARD))),
        "hung",
        "dataloader",
        (5,),
        "batch from its loader workers",
    ),
    "Ctrl-C in the launcher": Case(traceback(IN_LAUNCH, "KeyboardInterrupt"), "unknown", "unknown", (), "launcher"),
    "Ctrl-C in spawn": Case("^C" + traceback(IN_SPAWN, "KeyboardInterrupt"), "unknown", "unknown", (), "launcher"),
    "Ctrl-C in the loader": Case(traceback(IN_LOADER, "KeyboardInterrupt"), "hung", "dataloader", (), "num_workers"),
    "Ctrl-C in DataParallel": Case(
        traceback(IN_REPLICAS + IN_JOIN, "KeyboardInterrupt"), "hung", "unknown", (), "parallel_apply"
    ),
    "Ctrl-C at work": Case(
        steps(1, 5) + traceback([MAIN, STEP], "KeyboardInterrupt"), "unknown", "unknown", (), "may have been working"
    ),
    "one in its loader": Case(
        _dumps(IN_BACKWARD, IN_LOADER, IN_BACKWARD), "hung", "dataloader", (1,), "batch from its loader workers"
    ),
    "one in its own code": Case(_dumps(IN_SAVE, IN_BARRIER, IN_BARRIER), "hung", "rank_stuck", (0,), "upload.py:12"),
    "waiters on a line that syncs": Case(
        _dumps([MAIN, STEP], [MAIN, STEP], IN_SAVE, [MAIN, STEP]), "hung", "rank_stuck", (2,), "upload.py:12"
    ),
    "one in another collective": Case(
        _dumps(IN_ALL_REDUCE, IN_ALL_REDUCE, IN_BARRIER), "hung", "collective_mismatch", (2,), "barrier"
    ),
    "two in different collectives": Case(
        py_spy(800, IN_BARRIER) + py_spy(801, IN_ALL_REDUCE), "hung", "collective_mismatch", (), "in different calls"
    ),
    "all in one collective": Case(faulthandler(IN_ALL_REDUCE) * 2, "hung", "transport", (), "fit.py:52"),
    "a crash in native code": Case(
        labelled("[rank1]: ", faulthandler([MAIN, STEP], "Fatal Python error: Segmentation fault")),
        "failed",
        "rank_died",
        (1,),
        "crashed in native code",
    ),
}
MACHINE = {
    "NCCL says whose GPU it is": Case(
        init(0, 2) + init(1, 2).replace("busId 3000", "busId 44000") + timeout(0) + XID.format(79),
        "hung",
        "gpu_fault",
        (1,),
        "fallen off the bus",
    ),
    "the same bus id on another host": Case(
        init(1, 2).replace("busId 3000", "busId 44000") + XID.format(79).replace("gpu-a", "gpu-b"),
        "failed",
        "gpu_fault",
        (),
        "fallen off the bus",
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
        "[ 9.1] ahci 0000:02:00.1: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000e]\n" + NOISE,
        "unknown",
        "unknown",
        (),
        "initialised without an error",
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
    "busy GPUs": Case(nvidia_smi((100, 280), (99, 290)), "unknown", "unknown", (), "no hang and no failure"),
    "blocked in the kernel": Case(
        "[ 900.1] INFO: task python:811 blocked for more than 120 seconds.\n" + PS.format("Dl"),
        "hung",
        "blocked_io",
        (),
        "inside the kernel",
    ),
    "suspended": Case(PS.format("Tl"), "hung", "rank_stopped", (), "811"),
    "collect_env alone": Case(
        "PyTorch version: 2.6.0+cu124\nIs debug build: False\n", "unknown", "unknown", (), "no hang and no failure"
    ),
}
HEALTHY = {
    "an error caught at the top": Case(traceback([MAIN], "OSError: bad image") + steps(1, 9) + DONE, "healthy"),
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
        timeout(1)
        + "[default] Worker group FAILED. 2/3 attempts left; will restart worker group\n"
        + steps(1, 9)
        + DONE,
        "healthy",
    ),
    "torn down in order": Case(
        NOISE
        + nccl(0, "NCCL INFO [Service thread] Connection closed by localRank 0")
        + each(init, (0, 1), 2, "Destroy COMPLETE"),
        "healthy",
    ),
    "an error of a helper at exit": Case(
        steps(1, 9)
        + DONE
        + "Exception ignored in: <function Writer.__del__>\n"
        + traceback([("/proj/log.py", 9, "__del__")], "AttributeError: close"),
        "healthy",
    ),
    "settings that name time-outs": Case(
        "ddp_timeout=1800, TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC: 600, watchdog enabled\n" + steps(1, 9) + DONE, "healthy"
    ),
    "training until the log ends": Case(NOISE + steps(1, 9), "unknown", "unknown", (), "advances"),
}
CASES = ENDINGS | STACKS | MACHINE | HEALTHY
