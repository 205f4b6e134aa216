"""Small failures, each as a run sees it and as its log tells it."""

import pytest
from cluster.made_up import STILL, node, waiting
from logs.writers import (
    C10D,
    IN_ALL_REDUCE,
    IN_BARRIER,
    MAIN,
    OUT_OF_MEMORY,
    PEER_GONE,
    SITE,
    STEP,
    explain,
    init,
    py_spy,
    rank_traceback,
    torchrun,
)
from msgspec.structs import replace

from whyhang.diagnosing import diagnose
from whyhang.model import (
    Block,
    Ending,
    Error,
    Event,
    Evidence,
    Exit,
    Frame,
    Gpu,
    Machine,
    Process,
    Snippet,
    Syscall,
    Thread,
)

IN_BATON = [MAIN, STEP, (SITE + "torch/utils/file_baton.py", 42, "wait")]
REMOTE = "DistBackendError: NCCL error: remote process exited or there was a network error, ncclRemoteError"


def stack_of(frames):
    return tuple(Frame(*frame) for frame in reversed(frames))


def ended(rank, status, error=None, frames=(MAIN, STEP), **more):
    errors = (Error(*error.split(": ", 1), "fatal", stack_of(frames), time=1.0),) if error else ()
    return Process(rank, 2, "a", 800 + rank, state="exited", exit=Exit(status, 2.0 + rank), errors=errors, **more)


def failed(*processes, **more):
    return Evidence("run", processes, ending=Ending(1), **more)


def answer(diagnosis):
    return diagnosis.verdict, diagnosis.findings[0].cause, diagnosis.findings[0].culprit_ranks


@pytest.mark.parametrize(
    ("error", "frames", "cause", "culprits"),
    [
        (REMOTE, IN_ALL_REDUCE, "rank_died", ()),
        ("BrokenPipeError: [Errno 32] Broken pipe", [MAIN, STEP], "rank_died", (1,)),
        ("RuntimeError: Read error in shard 3", [MAIN, STEP], "rank_died", (1,)),
        ("RuntimeError: cannot fetch it: Socket Timeout", [MAIN, STEP], "rank_died", (1,)),
        (f"OutOfMemoryError: {OUT_OF_MEMORY}", [MAIN, STEP], "rank_died", (1,)),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", [MAIN, STEP], "rank_died", (1,)),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", [MAIN, STEP], "gpu_fault", (1,)),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", [MAIN, STEP], "dataloader", (1,)),
        ("RuntimeError: DDP expects same model across all ranks", [MAIN, STEP], "collective_mismatch", ()),
        ("DistBackendError: NCCL error in: x.cpp:9, unhandled system error", IN_BARRIER, "transport", ()),
        ("RuntimeError: Network is unreachable", [MAIN, (C10D, 9, "init_process_group")], "rendezvous", ()),
        (PEER_GONE, IN_ALL_REDUCE, "rank_died", (0,)),
    ],
)
def test_rank_1_dies_and_the_launcher_ends_rank_0(tmp_path, error, frames, cause, culprits):
    run = diagnose(failed(ended(0, -15), ended(1, 1, error, frames)))
    log = explain(tmp_path, rank_traceback(1, frames, error) + torchrun(1, 1, (0,)))
    assert answer(run) == answer(log) == ("failed", cause, culprits)
    assert run.findings[0].next_steps[0] == log.findings[0].next_steps[0]


def test_a_gpu_that_falls_off_the_bus_comes_before_the_error_that_it_causes(tmp_path):
    error = "RuntimeError: CUDA error: unspecified launch failure"
    machine = Machine("a", gpus=(Gpu(0, bus_id="0000:03:00.0"), Gpu(1, bus_id="0000:44:00.0")))
    xid = Event("xid", "NVRM: Xid 79", host="a", values={"code": "79", "bus_id": "0000:44:00"})
    ranks = ended(0, -15, devices=(0,)), ended(1, 1, error, devices=(1,))
    run = diagnose(failed(*ranks, machines=(machine,), events=(xid,)))
    lines = init(1, 2).replace("busId 3000", "busId 44000") + rank_traceback(1, [MAIN, STEP], error)
    log = explain(tmp_path, lines, "NVRM: Xid (PCI:0000:44:00): 79, GPU has fallen off the bus.\n")
    assert answer(run) == answer(log) == ("failed", "gpu_fault", (1,))
    assert run.findings[0].next_steps[0] == log.findings[0].next_steps[0]
    assert run.findings[0].next_steps[0].startswith("Reboot the host")


def asleep_in(frames, **more):
    """Rank 1 of three, while the others wait in a collective."""
    evidence = node("a", [0, 2], 3)
    thread = Thread(stack_of(frames), main=True, activity=STILL, syscall=Syscall("sleep", timed=True))
    odd = Process(1, 3, "a", 101, state="alive", threads=(thread,), **more)
    return replace(evidence, processes=(*evidence.processes, odd), stall=replace(evidence.stall, patience_s=4))


def test_the_lock_of_an_extension_is_named_live_as_in_a_pasted_stack(tmp_path):
    live = diagnose(asleep_in(IN_BATON))
    dumps = (py_spy(800 + n, at, f"--local_rank={n}") for n, at in enumerate((IN_BARRIER, IN_BATON, IN_BARRIER)))
    pasted = explain(tmp_path, "".join(dumps))
    assert answer(live) == answer(pasted) == ("hung", "blocked_io", (1,))
    assert live.findings[0].next_steps == pasted.findings[0].next_steps
    assert "delete the `lock` file" in live.findings[0].next_steps[0]


def test_a_projects_own_datasets_folder_is_no_library(tmp_path):
    frames = [MAIN, ("datasets/coco.py", 31, "load"), ("datasets/arrow_dataset.py", 9, "map")]
    dumps = (py_spy(800 + n, at, f"--local_rank={n}") for n, at in enumerate((IN_BARRIER, frames, IN_BARRIER)))
    assert explain(tmp_path, "".join(dumps)).findings[0].stuck_at == Frame("datasets/coco.py", 31, "load")


def test_an_exit_status_is_no_surer_for_a_rank_that_is_left_out():
    ranks = ended(0, 3), ended(1, 4)
    assert [diagnose(failed(*some)).findings[0].confidence for some in (ranks, ranks[:1], ranks[1:])] == [
        "possible"
    ] * 3


def test_a_line_is_no_surer_where_it_is_not_known_whether_the_rank_uses_a_gpu():
    def confidence(uses_gpu):
        evidence = replace(asleep_in([MAIN, STEP], uses_gpu=uses_gpu), machines=(Machine("a", gpus=(Gpu(0),)),))
        return diagnose(evidence).findings[0].confidence

    assert list(map(confidence, (True, None, False))) == ["possible", "possible", "likely"]


@pytest.mark.parametrize(
    ("condition", "is_named"),
    [
        ("if epoch > 0 and loss < best:", True),
        ("if world_size > 1 and loss < best:", True),
        ("if len(batch) < world_size:", True),
        ("if lora_rank > seen:", True),
        ("if world_size > 1:", False),
        ("if epoch % args.every == 0:", False),
    ],
)
def test_the_branch_around_a_collective_is_named_unless_all_ranks_take_it_alike(condition, is_named):
    loop = Block("loop", 10, 40, "for epoch in range(9):")
    guarded = Snippet("/proj/train.py", 30, "dist.barrier()", (Block("if", 29, 30, condition), loop))
    snippets = guarded, Snippet("/proj/train.py", 20, "dist.all_reduce(loss)", (loop,))
    finding = diagnose(node("a", [0, 1, 2], 3, odd=[1], snippets=snippets)).findings[0]
    assert (finding.culprit_ranks, condition in finding.next_steps[0]) == ((1,), is_named)


def test_what_a_log_reports_is_no_proof():
    ranks = (replace(waiting(rank, 3, "a", "barrier" if rank == 1 else "all_reduce"), threads=()) for rank in range(3))
    evidence = Evidence("dumps", tuple(ranks))
    logged = replace(evidence, source="logs", events=(Event("timeout", "timed out", 0),))
    assert [diagnose(one).findings[0].confidence for one in (evidence, logged)] == ["proven", "likely"]
