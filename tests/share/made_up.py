"""Made-up evidence and diagnoses, of any size, for the reports to render."""

from whyhang.model.code import Frame, Snippet
from whyhang.model.diagnosis import CollectiveId, DescribedGroup, Diagnosis, Finding
from whyhang.model.evidence import Check, Evidence, Gap, Gpu, Machine
from whyhang.model.history import Call, GroupLog, History, Pending, pack_calls
from whyhang.model.process import Error, Process, Thread
from whyhang.model.ranks import format_ranks, name_ranks

FOLDER = "/home/alice/detector"
SITE = "/home/alice/miniconda3/lib/python3.11/site-packages"
LOSS = Frame(f"{FOLDER}/train.py", 31, "detection_loss")
STEP = Frame(f"{FOLDER}/train.py", 44, "main")
BACKWARD = Frame(f"{FOLDER}/train.py", 46, "main")
TORCH = tuple(Frame(f"{SITE}/torch/nn/modules/module.py", 1500 + n, "_call_impl") for n in range(9))
WATCHER = Thread((Frame("/usr/lib/python3.11/threading.py", 331, "wait"),), name="Thread-1")
CALLS = (Call("all_gather", (1,), "float32", (LOSS, STEP)), Call("all_reduce", (1413,), "float32", (BACKWARD,)))


def mismatch(size, word=""):
    """One rank skipped collective 31, and the job blocked at 60. `word` goes into all text that comes from the job."""
    odd = size // 2
    others = tuple(rank for rank in range(size) if rank != odd)
    members = format_ranks(range(size))
    loss = Frame(LOSS.file + word, LOSS.line, LOSS.function + word)
    calls = (Call("all_gather" + word, (1,), "float32", (loss, STEP)), CALLS[1])

    def state(order, stack):
        log = GroupLog("0", None, members, "nccl" + word, 60, 59, pack_calls(order))
        history = History("flight_recorder", calls, (log,), (Pending("0", calls[order[-1]], 60),))
        return {"history": history, "threads": (Thread(stack, main=True), WATCHER)}

    usual = state([0, 1] * 30, (*TORCH, BACKWARD))
    skipping = state([0, 1] * 15 + [1, 0] * 15, (*TORCH[:2], loss, *TORCH, STEP))
    error = Error("OutOfMemoryError", f"CUDA out of memory.{word}", "caught", (TORCH[0], loss), STEP)
    processes = tuple(
        Process(
            rank, size, f"node{rank // 8}", 4000 + rank % 8,
            environment={"RANK": str(rank), "NCCL_SOCKET_IFNAME": "ib0" + word},
            versions={"python": "3.11.9", "torch": "2.4.0" + word, "numpy": "1.26.4"},
            errors=(error,) if rank == odd else (),
            **(skipping if rank == odd else usual),
        )
        for rank in range(size)
    )  # fmt: skip
    gpus = tuple(Gpu(n, "NVIDIA H100" + word, utilisation_percent=100, power_w=110 + n) for n in range(min(size, 8)))
    checks = (Check("driver", "ok", f"Driver 550.54.14 fully supports CUDA 12.1.{word}"),)
    machines = tuple(Machine(f"node{n}", {"driver": "550.54.14" + word}, gpus, checks) for n in range(-(-size // 8)))
    line = "        normalizer = mean_over_ranks(positive.sum().float())" + word
    snippets = (Snippet(loss.file, 31, line), Snippet(BACKWARD.file, 46, "    loss.backward()"))
    command = ("torchrun", f"{FOLDER}/train.py", "--data", "/scratch/alice/coco" + word)
    finding = Finding(
        "collective_mismatch", "proven", f"Rank {odd} skipped an all_gather that {name_ranks(others)} made.{word}",
        (odd,), others, loss, BACKWARD,
        evidence=(f"At collective 31, rank {odd} called all_reduce instead.{word}",),
        next_steps=(f"Every rank must make this call. Move it out of the `if` at line 30.{word}",),
        source=((30, "    if positive.any():"), (31, line)),
        divergence=CollectiveId("0", 31),
    )  # fmt: skip
    state_groups = (
        DescribedGroup(
            f"rank {odd}{word}", f"waits in all_gather 60{word}", (odd,), loss, is_root_cause=True, waits_for=(1,)
        ),
        DescribedGroup(name_ranks(others), "waits in all_reduce 60", others, BACKWARD, waits_for=(0,)),
    )
    gaps = (Gap("NCCL's own view" + word, "this NCCL has no RAS" + word, "Upgrade to NCCL 2.24." + word),)
    notes = (f"torch: 2.4.0 here, 2.3.1 in the baseline.{word}",)
    return (
        Evidence("run", processes, machines, command, FOLDER, snippets=snippets),
        Diagnosis("hung", (finding,), gaps, 13, 6.0, state_groups=state_groups, notes=notes),
    )


def all_different(size):
    """A ring of sends, with every rank at a line and a collective of its own: nothing folds."""
    frames = [Frame(f"{FOLDER}/pipeline.py", rank + 1, "exchange") for rank in range(size)]
    processes = tuple(
        Process(
            rank,
            size,
            threads=(Thread((*TORCH, frame), main=True),),
            history=History("probe", (Call("all_to_all", (rank, 4096), "bfloat16", (frame,)),), (
                GroupLog("0", issued=1, completed=1, recent=pack_calls([0])),
            )),
        )
        for rank, frame in enumerate(frames)
    )  # fmt: skip
    state_groups = tuple(
        DescribedGroup(f"rank {rank}", f"sends to rank {(rank + 1) % size}", (rank,), frame, True, ((rank + 1) % size,))
        for rank, frame in enumerate(frames)
    )
    finding = Finding("group_cycle", "proven", "Every rank sends before it receives.", tuple(range(size)))
    return Evidence("run", processes), Diagnosis("hung", (finding,), state_groups=state_groups)
