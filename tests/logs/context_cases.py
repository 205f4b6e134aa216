"""Made-up logs whose answer lies around the time-outs: in counters, sizes, bars, totals and broken tracebacks."""

from logs.writers import (
    DONE,
    IN_ALL_REDUCE,
    IN_BARRIER,
    MAIN,
    OUT_OF_MEMORY,
    SITE,
    STDLIB,
    STEP,
    Case,
    each,
    init,
    labelled,
    rank_traceback,
    steps,
    timeout,
    torchrun,
    traceback,
)

SCORING = [MAIN, STEP, ("/proj/metrics.py", 17, "score")]
IN_A_CHILD = [(STDLIB + "multiprocessing/process.py", 314, "_bootstrap"), ("/proj/feed.py", 9, "produce")]
IN_A_THREAD = [(STDLIB + "threading.py", 1016, "_bootstrap_inner"), ("/proj/feed.py", 9, "produce")]
CHILD_DIED = "Process Process-2:\n" + traceback(IN_A_CHILD, "KeyError: 'text'")
MISMATCH = each(timeout, (1, 2)) + timeout(3, op="BROADCAST")


def gather_timeout(rank, size, **options):
    return timeout(rank, op="_ALLGATHER_BASE", numel=64, **options).replace("NumelOut=64", f"NumelOut={64 * size}")


def cut_off(frames):
    """Return a traceback without its last line."""
    return traceback(frames, "").rstrip("\n") + "\n"


def without_header(text):
    return text.partition("\n")[2]


def bar(name, done, elapsed, left="09:00"):
    named = f"{name}: " if name else ""
    return f"{named}{done // 10:3}%|###       | {done}/1000 [{elapsed}<{left}, 1.20it/s]\n"


def counted(numbers, total, unit="step"):
    return "".join(f"{unit} {number}/{total} loss {9 / (number + 1):.4f}\n" for number in numbers)


def skipped_samples(count, frames=(("/proj/data.py", 30, "load"),)):
    """Return steps, after each of which rank 0 prints an error that it has caught."""
    lines = []
    for step in range(1, count + 1):
        error = f"OSError: sample {step} is truncated"
        lines += [steps(step, step), rank_traceback(0, frames, error) if frames else f"[rank0]: {error}\n"]
    return "".join(lines)


_COUNTERS = {
    "one collective apart, and all have issued more": Case(
        each(timeout, (0, 2, 3), queued=30) + timeout(1, 78, "_ALLGATHER_BASE", queued=27),
        "hung",
        "transport",
        (),
        "rank 1 finished collective 77",
        never_says=("same collectives",),
    ),
    "half of an excerpt is one collective further": Case(
        each(timeout, (4, 5), queued=5, torch=(2, 4)) + each(timeout, (6, 7), 78, queued=4, torch=(2, 4)),
        "hung",
        "transport",
        (),
        "no mismatch",
    ),
    "one collective apart, and the rank in front issued no more": Case(
        each(timeout, (0, 2, 3), queued=30) + timeout(1, 78, numel=1), "hung", "collective_mismatch", (), "who went"
    ),
    "one collective apart, with no counters": Case(
        each(timeout, (0, 2, 3), torch=(2, 1)) + timeout(1, 78, torch=(2, 1)),
        "hung",
        "collective_mismatch",
        (),
        "who went",
    ),
    "only a broadcast's sender is further, and a rank is silent": Case(
        init(0, 4) + each(timeout, (1, 2), op="BROADCAST", queued=9) + timeout(0, 78, queued=8),
        "hung",
        "unknown",
        (),
        "different collectives",
    ),
    "nothing has ever completed": Case(
        each(timeout, (0, 1), 1, "BROADCAST", queued=200), "hung", "transport", (), "NCCL_P2P_DISABLE"
    ),
    "nothing has completed, and a rank never came": Case(
        "WORLD_SIZE=3\n" + each(timeout, (0, 1), 1), "hung", "rank_stuck", (2,), "alone reports no timeout"
    ),
}

_SIZES_OF_THREE = {
    "a variable": "MASTER_PORT=29500 WORLD_SIZE=3",
    "prose": "World size: 3",
    "Megatron's": "using world size: 3, data-parallel size: 3",
    "Accelerate's": "Num processes: 3\nProcess index: 0",
    "fairseq's": "INFO | fairseq_cli.train | training on 3 devices (GPUs/TPUs)",
    "torchrun alone": "torchrun --standalone --nproc-per-node 3 fit.py",
    "torchrun on one node": "torchrun --nproc_per_node=3 --nnodes=1 fit.py",
    "accelerate's command": "accelerate launch --multi_gpu --num_processes 3 fit.py",
}
_SIZES_OF_A_PART = {
    "a node's": "LOCAL_WORLD_SIZE=3\nlocal world size: 3",
    "a group's": "tensor parallel world size: 3, DP world size: 3",
    "one of twelve nodes'": "torchrun --nnodes=12 --nproc_per_node=3 fit.py",
}
_ELIMINATION = {
    **{
        f"the world size as {name}": Case(f"{line}\n" + each(timeout, (0, 1)), "hung", "rank_stuck", (2,), "alone")
        for name, line in _SIZES_OF_THREE.items()
    },
    **{
        f"{name} size is not the world's": Case(
            f"{line}\n" + each(timeout, (0, 1)), "hung", "unknown", (), "If those are all the ranks"
        )
        for name, line in _SIZES_OF_A_PART.items()
    },
    "a size below the ranks is not the world's": Case(
        "world size: 2\n" + each(timeout, range(4)), "hung", "unknown", (), "If those are all the ranks"
    ),
    "a gather's tensors give the size": Case(each(gather_timeout, (0, 1, 2), 4), "hung", "rank_stuck", (3,), "alone"),
    "a gather's tensors show that all are there": Case(
        each(gather_timeout, (0, 1), 2), "hung", "transport", (), "Every rank issued it"
    ),
    "a gather's tensors show that many are left out": Case(
        each(gather_timeout, (0, 1, 3), 16), "hung", "unknown", (), "cannot say of whom"
    ),
    "a gather's tensors give a subgroup's size": Case(
        gather_timeout(5, 2, member=1, group=3), "hung", "unknown", (), "cannot say of whom"
    ),
    "one rank's gather is pasted alone": Case(gather_timeout(1, 2), "hung", "unknown", (), "cannot say of whom"),
    **{
        f"one member of {name} is silent": Case(
            "".join(gather_timeout(rank, 4, member=member, group=3) for member, rank in ranks.items()),
            "hung",
            "rank_stuck",
            (silent,),
            "a group of 4",
        )
        for name, ranks, silent in (
            ("a node's group", {0: 8, 1: 9, 2: 10}, 11),
            ("a group across nodes", {0: 1, 2: 17, 3: 25}, 9),
        )
    },
    "one member of an uneven group is silent": Case(
        "".join(gather_timeout(rank, 4, member=member, group=3) for member, rank in enumerate((8, 9, 14))),
        "hung",
        "unknown",
        (),
        "cannot say of whom",
    ),
    "an unlabelled death, and the other of two times out": Case(
        "world_size=2\n" + traceback(SCORING, f"torch.OutOfMemoryError: {OUT_OF_MEMORY}") + timeout(1, torch=(2, 1)),
        "hung",
        "rank_died",
        (0,),
        "rank 0 alone did not",
    ),
    "an unlabelled death, and three ranks are silent": Case(
        "world_size=4\n" + traceback(SCORING, "KeyError: 'auc'") + timeout(1), "hung", "rank_died", (), "KeyError"
    ),
}

_BROKEN_TRACEBACKS = {
    "a traceback with neither end": Case(
        without_header(cut_off(SCORING)) + timeout(1), "hung", "rank_died", (), "metrics.py:17"
    ),
    "a labelled traceback that breaks off": Case(
        steps(1, 4) + labelled("[rank2]: ", cut_off(SCORING)) + timeout(0), "hung", "rank_died", (2,), "breaks off"
    ),
    "a traceback that breaks off, and one silent rank": Case(
        cut_off(SCORING) + each(timeout, (0, 1, 3)), "hung", "rank_died", (2,), "breaks off"
    ),
    "a traceback that a time-out cuts in two": Case(
        cut_off(SCORING[:2]) + timeout(1) + without_header(traceback(SCORING[2:], "ValueError: no positives")),
        "hung",
        "rank_died",
        (),
        "no positives",
    ),
    "a whole traceback without its header": Case(
        without_header(traceback(SCORING, "ValueError: no positives")) + each(timeout, (0, 1, 3)),
        "hung",
        "rank_died",
        (2,),
        "no positives",
    ),
    "a waiter's traceback that breaks off": Case(cut_off(IN_ALL_REDUCE) + timeout(1), "hung", "unknown", (), "waits"),
    "a traceback that breaks off after the time-out": Case(
        timeout(1) + cut_off(SCORING), "hung", "unknown", (), "victim"
    ),
    "a warning's frames are no traceback": Case(
        steps(1, 40) + "Graph break in user code:\n" + without_header(cut_off(SCORING)) + timeout(1),
        "hung",
        "unknown",
        (),
        "victim",
    ),
}

_INTERRUPTS = {
    "one rank is interrupted first": Case(
        rank_traceback(2, SCORING, "KeyboardInterrupt") + timeout(0), "hung", "rank_died", (2,), "KeyboardInterrupt"
    ),
    "an unlabelled interrupt, and one silent rank": Case(
        traceback(SCORING, "KeyboardInterrupt") + each(timeout, (0, 1, 3)), "hung", "rank_died", (2,), "metrics.py:17"
    ),
    "a waiter is interrupted first": Case(
        rank_traceback(2, IN_ALL_REDUCE, "KeyboardInterrupt") + timeout(0), "hung", "unknown", (), "interrupted"
    ),
    "Lightning catches the interrupt": Case(
        "Detected KeyboardInterrupt, attempting graceful shutdown ...\n" + timeout(3),
        "hung",
        "unknown",
        (),
        "had been interrupted",
    ),
    "an interrupt after the time-out": Case(
        timeout(3) + traceback(SCORING, "KeyboardInterrupt"), "hung", "unknown", (), "victim", ("Before that",)
    ),
}

_BARS = {
    "a bar advances after the time-out": Case(
        bar("", 300, "14:00") + timeout(3) + "".join(bar("", 300 + n, f"14:0{n}") for n in range(1, 5)),
        "hung",
        "rank_stuck",
        (),
        "slow, not hung",
    ),
    "a bar has run for as long as the wait": Case(
        bar("Tokenizing train dataset", 600, "09:58") + timeout(3), "hung", "rank_stuck", (), '"Tokenizing train'
    ),
    "a bar needs longer than the time-out": Case(
        bar("Compiling kernels", 400, "05:00") + timeout(3), "hung", "unknown", (), "If that bar was still moving"
    ),
    "a bar runs while another rank waits at the store": Case(
        bar("Filter", 470, "30:11") + traceback(IN_BARRIER, "RuntimeError: Socket Timeout"),
        "hung",
        "rendezvous",
        (),
        'the bar "Filter" was at 470 of 1000 after 30:11',
    ),
    "a short bar broke off": Case(
        bar("Scoring", 400, "00:20", "00:30") + timeout(3), "hung", "unknown", (), '"Scoring"', ("raise the timeout",)
    ),
    **{
        f"{name} is not what the ranks waited for": Case(
            lines + timeout(3), "hung", "unknown", (), "victim", ("the bar", "progress bar")
        )
        for name, lines in {
            "training's bar": bar("Epoch 2", 400, "10:00"),
            "a bar with no name": bar("", 400, "10:00"),
            "a full bar": bar("Loading shards", 1000, "10:00", "00:00"),
            "a bar before training": bar("Loading shards", 900, "10:00") + steps(1, 3),
            "the waiter's own bar": "[rank3]: " + bar("Scoring", 400, "10:00"),
        }.items()
    },
}

_ENDINGS = {
    "Ray says that the job succeeded": Case(counted((97, 98), 100) + "Job 'raysubmit_Xy1' succeeded\n", "healthy"),
    "Ray says that the job failed": Case(
        steps(1, 4) + "Job 'raysubmit_Xy1' failed\n", "failed", "unknown", (), "ray job status"
    ),
    "Ray says that the job was stopped": Case(
        steps(1, 4) + "Job 'nightly' was stopped\n", "failed", "unknown", (), "ray job stop"
    ),
    "Ray's failure follows an error": Case(
        traceback(SCORING, "KeyError: 'auc'") + "Job 'raysubmit_Xy1' failed\n", "failed", "rank_died", (), "KeyError"
    ),
    "finished, far from the last step": Case(
        counted(range(10, 70, 10), 900) + DONE, "unknown", "unknown", (), "step 60 of 900"
    ),
    "finished, far from the last epoch": Case(
        counted((1, 2, 3), 40, "Epoch") + "All done\n", "unknown", "unknown", (), "epoch 3 of 40"
    ),
    "finished, in the middle of a bar": Case(
        bar("Training", 100, "01:00") + bar("Training", 110, "01:06") + DONE, "unknown", "unknown", (), "110 of 1000"
    ),
    "the last step of the first epoch": Case(
        "Epoch 1/9\n" + counted((48, 49, 50), 50), "unknown", "unknown", (), "silent hang"
    ),
    "finished, one line before the total": Case(counted(range(0, 900, 100), 900) + DONE, "healthy"),
    "finished, with only the first step of each epoch shown": Case(
        "".join(f"Epoch {epoch}/3 step 0/500 loss 0.{epoch}\n" for epoch in (1, 2, 3)) + DONE, "healthy"
    ),
    "another program's job failed": Case("Job 'upload' failed, retrying\n" + steps(1, 4) + DONE, "healthy"),
    "finished early, and says why": Case(counted((1, 2, 3), 40, "Epoch") + "Early stopping\n" + DONE, "healthy"),
    "finished early, by the launcher's word": Case(
        counted((1, 2, 3), 40) + "[INFO] [launch.py:347:main] Process 51 exits successfully.\n", "healthy"
    ),
    "finished, after an evaluation that was cut short": Case(
        counted((38, 39, 40), 40) + counted((1, 2), 500, "Eval step") + DONE, "healthy"
    ),
}

_ERRORS = {
    "an error that the job got over again and again": Case(
        skipped_samples(30) + MISMATCH, "hung", "collective_mismatch", (3,), "broadcast", ("OSError",)
    ),
    "the same without its traceback": Case(
        skipped_samples(30, frames=()) + MISMATCH, "hung", "collective_mismatch", (3,), "broadcast", ("OSError",)
    ),
    "a new error among the usual ones": Case(
        skipped_samples(30) + rank_traceback(0, [STEP], "KeyError: 'mask'") + each(timeout, (1, 2, 3)),
        "hung",
        "swallowed_exception",
        (0,),
        "KeyError",
    ),
    "an error that is tried again and again": Case(
        skipped_samples(1)
        + steps(2, 6)
        + rank_traceback(0, [("/proj/data.py", 30, "load")], "OSError: sample 7 is truncated") * 30
        + each(timeout, (1, 2, 3)),
        "hung",
        "swallowed_exception",
        (0,),
        "OSError",
    ),
    "only a child died": Case(CHILD_DIED, "unknown", "swallowed_exception", (), "A child process died of KeyError"),
    "only a thread died": Case(
        steps(1, 3) + "Exception in thread Thread-3:\n" + traceback(IN_A_THREAD, "KeyError: 'text'"),
        "unknown",
        "swallowed_exception",
        (),
        "Thread Thread-3 died",
    ),
    "only a task died": Case(
        "Task exception was never retrieved\n" + traceback(IN_A_THREAD[1:], "KeyError: 'text'"),
        "unknown",
        "swallowed_exception",
        (),
        "An asyncio task died",
    ),
    "a child died, and then its rank": Case(CHILD_DIED + torchrun(0, 1), "failed", "rank_died", (0,), "KeyError"),
    "a child that trains died": Case(
        traceback([*IN_A_CHILD, (SITE + "torch/nn/modules/module.py", 1500, "_call_impl")], "TypeError: no mask"),
        "failed",
        "rank_died",
        (),
        "no mask",
    ),
}

CASES = _COUNTERS | _ELIMINATION | _BROKEN_TRACEBACKS | _INTERRUPTS | _BARS | _ENDINGS | _ERRORS
