"""Made-up logs of jobs that end from outside, or noisily, with no fault of their own."""

from logs.writers import (
    DONE,
    IN_ALL_REDUCE,
    MAIN,
    PEER_GONE,
    SITE,
    STDLIB,
    Case,
    rank_traceback,
    steps,
    torchrun,
    traceback,
)

CANCELLED = "slurmstepd: error: *** JOB 12 ON gpu-a CANCELLED AT 2025-07-12T09:30:00 DUE TO {} ***\n"
SIGNALLED = traceback(
    [MAIN, (SITE + "torch/distributed/run.py", 900, "main")],
    "torch.distributed.elastic.multiprocessing.api.SignalException: Process 700 got signal: {}",
)
FALLOUT = rank_traceback(1, IN_ALL_REDUCE, PEER_GONE) + rank_traceback(2, IN_ALL_REDUCE, PEER_GONE)
FALLOUT += "srun: error: gpu-a: tasks 1-2: Exited with exit code 1\n"
IN_CLEAN_UP = [(STDLIB + "multiprocessing/util.py", 300, "_run_finalizers"), (STDLIB + "shutil.py", 679, "rmtree")]
IN_THREAD = [(STDLIB + "threading.py", 1016, "_bootstrap_inner"), ("/proj/feed.py", 9, "pull")]
AT_EXIT = "Exception ignored in atexit callback: <function tidy>\n" + traceback(IN_CLEAN_UP[1:], "OSError: busy")
ENGINE_GONE = "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.\n"
TRAINED = steps(1, 5) + DONE

STARVED = traceback(
    [MAIN, (SITE + "torch/utils/data/dataloader.py", 1449, "_get_data")],
    "RuntimeError: DataLoader timed out after 60 seconds",
)

CASES = {
    "training, a time-out, then a bare finished": Case(
        steps(1, 5) + STARVED + "finished\n", "hung", "dataloader", (), "timed out"
    ),
    "a time-out, a failed task, then a bare finished": Case(
        STARVED + "srun: error: gpu-a: task 0: Exited with exit code 1\nfinished\n",
        "hung",
        "dataloader",
        (),
        "timed out",
    ),
    "a time-out, then something else is done": Case(
        STARVED + "The upload of the metrics is done\n", "hung", "dataloader", (), "timed out"
    ),
    "a bare finished, then a time-out": Case("finished\n" + STARVED, "hung", "dataloader", (), "timed out"),
    "preempted": Case(steps(1, 5) + CANCELLED.format("PREEMPTION") + FALLOUT, "failed", "unknown", (), "no fault"),
    "requeued": Case(CANCELLED.format("JOB REQUEUE") + FALLOUT, "failed", "unknown", (), "starts again"),
    "requeued, and then trained": Case(steps(1, 5) + CANCELLED.format("JOB REQUEUE") + FALLOUT + TRAINED, "healthy"),
    "an error before the requeue": Case(
        rank_traceback(1, [MAIN], "KeyError: 'label'") + CANCELLED.format("JOB REQUEUE"),
        "failed",
        "rank_died",
        (1,),
        "KeyError",
    ),
    "a failed node": Case(
        "srun: error: Node failure on gpu-b\n" + CANCELLED.format("NODE FAILURE") + FALLOUT,
        "failed",
        "rank_died",
        (),
        "node gpu-b",
    ),
    "a failed task": Case(steps(1, 5) + CANCELLED.format("TASK FAILURE"), "failed", "rank_died", (), "tasks failed"),
    "a failed task, and its error": Case(
        rank_traceback(0, [MAIN], "KeyError: 'label'") + CANCELLED.format("TASK FAILURE") + FALLOUT,
        "failed",
        "rank_died",
        (0,),
        "KeyError",
    ),
    "a failed task, and its peers": Case(
        CANCELLED.format("TASK FAILURE") + FALLOUT, "failed", "rank_died", (0,), "lost the connection"
    ),
    "a closed terminal, by its traceback": Case(SIGNALLED.format(1) + FALLOUT, "failed", "unknown", (), "tmux"),
    "a closed terminal, by what it passes on": Case(
        "WARNING:torch.distributed.elastic:Sending process 801 closing signal SIGHUP\n", "failed", "unknown", (), "tmux"
    ),
    "ended from outside": Case(steps(1, 5) + SIGNALLED.format(15), "unknown", "unknown", (), "SIGTERM from outside"),
    "a finalizer after the end": Case(
        TRAINED + traceback(IN_CLEAN_UP, "OSError: [Errno 16] Device or resource busy: '.nfs0001'"), "healthy"
    ),
    "a thread after the end": Case(
        TRAINED + "Exception in thread Thread-2:\n" + traceback(IN_THREAD, "EOFError"), "healthy"
    ),
    "a store that goes first": Case(
        TRAINED + "[rank1]:[W712 09:30:01.1 TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer\n"
        "what():  CUDA error: driver shutting down\n",
        "healthy",
    ),
    "done, and then an exit handler": Case("Export completed.\n" + AT_EXIT, "healthy"),
    "vLLM's engine goes after the last prompt": Case(
        "Processed prompts: 100%|██| 4/4 [00:01<00:00]\n" + ENGINE_GONE, "healthy"
    ),
    "vLLM's engine goes before it": Case(
        "Processed prompts: 50%|█ | 2/4 [00:01<00:01]\n" + ENGINE_GONE, "unknown", "unknown", (), "whole log"
    ),
    "an exit handler alone": Case(AT_EXIT, "unknown", "unknown", (), "as it exits"),
    "one part is done, and then an error": Case(
        "Export completed.\n" + traceback([MAIN], "KeyError: 3") + AT_EXIT, "failed", "rank_died", (), "KeyError"
    ),
    "the store goes in mid-run": Case(
        steps(1, 5) + '[rank9]:[W712 09:30:01.1 ProcessGroupNCCL.cpp:1] Failed to check the "should dump" flag on'
        " TCPStore, (maybe TCPStore server has shut down too early)\n",
        "failed",
        "rank_died",
        (),
        "first node",
    ),
    "a failure to save after the end": Case(
        TRAINED + rank_traceback(0, [MAIN], "OSError: [Errno 122] Disk quota exceeded"),
        "failed",
        "rank_died",
        (0,),
        "quota",
    ),
    "another command was killed": Case("run.sh: line 4:  77 Killed   python warm.py\n" + TRAINED, "healthy"),
    "a traceback that is no error's": Case(
        traceback([MAIN], "SystemExit: 0") + 60 * "loading\n" + steps(1, 2), "unknown", "unknown", (), "advances"
    ),
    "a crash after the end": Case(TRAINED + torchrun(1, -11), "failed", "rank_died", (1,), "SIGSEGV"),
}
