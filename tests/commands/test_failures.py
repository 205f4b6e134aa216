"""The rank that fails first may be the one at fault, or only the one that noticed."""

import json
import os

import pytest
from harness import PYTHON, free_port, lines_of, marked_lines, torchrun

from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress

JOB = """
    import atexit, datetime, os, subprocess, sys, time
    import torch, torch.distributed as dist

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            time.sleep(3600)

    dist.init_process_group("gloo")
    rank, fault = dist.get_rank(), sys.argv[1]
    for step in range(9):
        own = fault if (rank, step) == (1, 7) else None
        if own == "abort":
            os.abort()
        if own == "download":
            raise ConnectionResetError(104, "Connection reset by peer")
        if own == "server":
            raise RuntimeError("Timed out waiting for the reward server: timed out after 30 s")
        if own == "child":
            subprocess.run(["sleep", "3600"], timeout=0.1)
        if own == "loader":
            next(iter(torch.utils.data.DataLoader(Endless(), num_workers=1, timeout=0.1)))
        if own == "bytes":
            dist.broadcast(torch.tensor([-1]), 1)
        if own == "sleep":
            time.sleep(3600)
        if (fault, step) == ("bytes", 7):
            dist.broadcast_object_list([step], 1)
        if (fault, step) == ("model", 7):
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2 if rank else 3, 1))
        if (fault, step) == ("sleep", 7):
            atexit.register(time.sleep, 3600)
            dist.monitored_barrier(timeout=datetime.timedelta(seconds=0.5))
        dist.all_reduce(torch.ones({"more": 600, "less": 6}.get(own, 60)))  # <-
"""
# Every rank is left to fail by itself, so that each one that can leaves its history. There are no journals, as on NCCL.
PATIENT_LAUNCHER = """
    import os, subprocess, sys
    import torch

    os.unlink(os.environ["WHYHANG_PROBE_DIR"] + "/journals")
    numbers = range(int(os.environ["WORLD_SIZE"]))
    ranks = [subprocess.Popen([sys.executable, *sys.argv[1:]], env=dict(os.environ, RANK=str(n))) for n in numbers]
    sys.exit(any([rank.wait() for rank in ranks]))
"""
WORKS_THEN_TIMES_OUT = """
    import atexit, datetime, os, sys, time

    while not os.path.exists("go"): sum(range(10_000))  # <-
    import torch.distributed as dist  # <-

    atexit.register(time.sleep, int(sys.argv[1]))
    briefly = datetime.timedelta(seconds=0.1)
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0, world_size=2, timeout=briefly)
"""
GOES_ON = """
    import os, sys, torch, torch.distributed as dist

    if "RANK" in os.environ:
        dist.init_process_group("gloo", "file://" + os.path.abspath("again"), rank=0, world_size=1)
    while not os.path.exists("go"): sum(range(10_000))  # <-
    print("finished")
"""
TIMES_OUT = """
    import datetime, os, sys, time, torch, torch.distributed as dist

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            time.sleep(3600)

    if sys.argv[1] == "rank":
        briefly = datetime.timedelta(seconds=0.1)
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=1, world_size=2, timeout=briefly)
    try:
        next(iter(torch.utils.data.DataLoader(Endless(), num_workers=1, timeout=0.1)))
    finally:
        for worker in torch.multiprocessing.active_children():
            worker.terminate()
"""


def launch(box, ranks, fault, options=()):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    scripts = box.write("launch.py", PATIENT_LAUNCHER), box.write("job.py", JOB)
    return box.run(PYTHON, *scripts, fault, options=options, env=meeting)


@pytest.mark.parametrize(
    ("ranks", "fault", "cause", "culprits"),
    [
        (3, "more", "collective_mismatch", [1]),
        (2, "download", "rank_died", [1]),
        (2, "more", "rank_died", []),
        (2, "less", "rank_died", [1]),
        (2, "abort", "rank_died", [1]),
        (2, "child", "rank_died", [1]),
        (2, "server", "rank_died", [1]),
        (2, "bytes", "rank_died", []),
        (3, "model", "collective_mismatch", []),
    ],
)
def test_a_failure_is_put_down_to_the_rank_at_fault_or_to_nobody(box, ranks, fault, cause, culprits):
    run = launch(box, ranks, fault)
    assert (run.status, run.report["verdict"]) == (1, "failed"), run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == (cause, culprits), run.stderr
    if (fault, ranks) == ("more", 3):
        assert lines_of(run.finding) == marked_lines(box.folder / "job.py")


def test_a_rank_whose_loader_timed_out_is_no_victim(box):
    run = launch(box, 2, "loader")
    assert (run.status, run.report["verdict"], run.finding["culprit_ranks"]) == (1, "hung", [1]), run.stderr


@pytest.mark.parametrize("linger", [0, 3600], ids=["it ends", "it lingers"])
def test_work_that_ended_before_a_short_time_out_is_not_blamed_for_it(box, linger):
    run = box.run(PYTHON, box.write("job.py", WORKS_THEN_TIMES_OUT), str(linger), options=["--patience", "4"])
    run.wait_for_verdict("slow")
    box.write("go", "")
    run.wait_for_verdict("hung")
    assert not set(lines_of(run.finding)) & set(marked_lines(box.folder / "job.py")), run.stderr


@pytest.mark.parametrize(
    ("first", "then"),
    [("loader", ""), ("rank", ""), ("rank", "RANK=0 WORLD_SIZE=1")],
)
def test_a_job_that_goes_on_after_a_time_out_is_not_stopped(box, first, then):
    box.write("first.py", TIMES_OUT)
    box.write("second.py", GOES_ON)
    script = f"python first.py {first}; {then} python second.py"
    run = box.run("sh", "-c", script, options=["--on-hang", "stop", "--patience", "20"])
    run.wait_for_verdict("slow")
    assert lines_of(run.finding) == marked_lines(box.folder / "second.py"), run.stderr
    box.write("go", "")
    assert (run.status, run.stdout) == (0, "finished\n"), run.stderr
    assert "Stopping" not in run.stderr


def test_an_exit_handler_that_is_stuck_outside_python_is_a_hang(box):
    run = box.run(PYTHON, "-c", "import atexit, time, torch; atexit.register(time.sleep, 3600)")
    assert (run.status, run.finding["cause"]) == (124, "exit_hang"), run.stderr


def test_ranks_that_are_slow_to_die_of_a_time_out_are_not_blamed(box):
    run = launch(box, 3, "sleep", options=["--on-hang", "stop", "--patience", "1h"])
    run.wait_for_verdict("hung")
    assert [finding["culprit_ranks"] for finding in run.report["findings"]] == [[1]], run.stderr


def test_under_torchrun_the_rank_that_noticed_is_not_blamed(box):
    run = box.run(*torchrun(3, box.write("job.py", JOB), "more"), options=[])
    assert (run.status, run.report["verdict"]) == (1, "failed"), run.stderr
    assert run.finding["culprit_ranks"] == [1], run.stderr


@pytest.mark.parametrize(("next_came_at", "is_kept"), [(9, True), (11, False)], ids=["its peer", "a later launch"])
def test_a_rank_that_ends_before_the_next_is_seen_is_dropped_only_for_a_later_launch(box, next_came_at, is_kept):
    def show(pid, rank, came_at, joined_at):
        facts = {"rank": rank, "world_size": 2, "address": None, "joined": True, "finished_at": None}
        facts |= {"new_groups": [], "errors": [], "came_at": came_at, "joined_at": joined_at}
        facts |= {name: {} for name in ("members", "child_exits", "failures", "versions", "environment")}
        box.write(f"{pid}.facts", json.dumps(facts))
        box.write(f"{pid}.status", json.dumps({"steps": 0, "batches": 0, "iterations": 0, "collectives": 0}))
        progress.advanced()

    probes, ended = ProbeFolder(box.folder), box.start("true").wait().pid
    progress = Progress(probes)
    show(ended, 0, 1, 10)
    assert progress.newly_ended() == [ended]
    show(os.getpid(), 1, next_came_at, next_came_at + 1)
    progress.sweep()
    assert (probes.facts(ended) is not None) is is_kept
