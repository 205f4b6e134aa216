"""A rank that is aborted may be the one at fault, or only the one that noticed."""

import json
import os

import pytest
from harness import PYTHON, free_port, lines_of, marked_lines, torchrun

from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress

JOB = """
    import os, sys
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    rank, fault = dist.get_rank(), sys.argv[1]
    for step in range(9):
        is_faulty = (rank, step) == (1, 7)
        if is_faulty and fault == "abort":
            os.abort()
        dist.all_reduce(torch.ones({"more": 600, "less": 6}[fault] if is_faulty else 60))  # <-
"""
# Every rank is left to fail by itself, so that each one that can leaves its history.
PATIENT_LAUNCHER = """
    import os, subprocess, sys
    import torch

    numbers = range(int(os.environ["WORLD_SIZE"]))
    ranks = [subprocess.Popen([sys.executable, *sys.argv[1:]], env=dict(os.environ, RANK=str(n))) for n in numbers]
    sys.exit(any([rank.wait() for rank in ranks]))
"""
LATER = pytest.mark.extended


@pytest.mark.parametrize(
    ("ranks", "fault", "cause", "culprits"),
    [
        (3, "more", "collective_mismatch", [1]),
        pytest.param(2, "more", "rank_died", [], marks=LATER),
        pytest.param(2, "less", "rank_died", [1], marks=LATER),
        pytest.param(2, "abort", "rank_died", [1], marks=LATER),
    ],
)
def test_an_abort_is_put_down_to_the_rank_at_fault_or_to_nobody(box, ranks, fault, cause, culprits):
    job = box.write("job.py", JOB)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    run = box.run(PYTHON, box.write("launch.py", PATIENT_LAUNCHER), job, fault, options=[], env=meeting)
    assert (run.status, run.report["verdict"]) == (1, "failed"), run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == (cause, culprits), run.stderr
    assert lines_of(run.finding) == (marked_lines(job) if cause == "collective_mismatch" else [])


@LATER
def test_under_torchrun_the_rank_that_noticed_is_not_blamed(box):
    """Whether the others leave a history before torchrun ends them is a race."""
    run = box.run(*torchrun(3, box.write("job.py", JOB), "more"), options=[])
    assert (run.status, run.report["verdict"]) == (1, "failed"), run.stderr
    assert run.finding["culprit_ranks"] in ([], [1]), run.stderr


@pytest.mark.parametrize(("next_came_at", "is_kept"), [(9, True), (11, False)], ids=["its peer", "a later launch"])
def test_a_rank_that_ends_before_the_next_is_seen_is_dropped_only_for_a_later_launch(box, next_came_at, is_kept):
    def show(pid, rank, came_at, joined_at):
        facts = {"rank": rank, "world_size": 2, "address": None, "joined": True, "finished_at": None}
        facts |= {"new_groups": [], "errors": [], "came_at": came_at, "joined_at": joined_at}
        facts |= {name: {} for name in ("members", "child_exits", "failures", "versions", "environment")}
        box.write(f"{pid}.facts", json.dumps(facts))
        box.write(f"{pid}.status", json.dumps({"steps": 0, "batches": 0, "turns": 0, "collectives": 0}))
        progress.advanced()

    probes, ended = ProbeFolder(box.folder), box.start("true").wait().pid
    progress = Progress(probes)
    show(ended, 0, 1, 10)
    assert progress.newly_ended() == [ended]
    show(os.getpid(), 1, next_came_at, next_came_at + 1)
    progress.sweep()
    assert (probes.facts(ended) is not None) is is_kept
