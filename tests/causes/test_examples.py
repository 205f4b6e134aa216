"""The jobs in examples/causes get the answers that docs/causes.md shows for them."""

import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import PYTHON, ROOT, from_a_shell_loop, lines_of, torchrun

EXAMPLES = ROOT / "examples" / "causes"


class Example(NamedTuple):
    cause: str
    culprits: list
    line: str
    """Text of a line that the report must name."""
    ranks: int = 0
    """How many processes torchrun starts. With none, plain Python runs the job."""


JOBS = {
    "log_the_loss": Example("collective_mismatch", [0], "mean_over_ranks(loss.detach())", ranks=3),
    "uneven_shards": Example("uneven_work", [2], "for batch in loader", ranks=3),
    "skip_on_oom": Example("swallowed_exception", [1], "torch.ones(length, length)", ranks=3),
    "wrong_world_size": Example("rendezvous", [2], "init_process_group"),
    "ring": Example("group_cycle", [0, 1, 2], "dist.recv", ranks=3),
    "replay_buffer": Example("lock_deadlock", [], "with self.items_lock"),
    "forked_cache": Example("dataloader", [], "with self.cache_lock"),
    "list_files": Example("blocked_io", [0], "lister.wait()", ranks=2),
    "sample_negative": Example("busy_loop", [1], "other", ranks=2),
    "uploader": Example("exit_hang", [], "checkpoints.get()"),
    "pipeline": Example("transport", [], "dist.send", ranks=2),
    "rate_limit": Example("rank_stuck", [1], "time.sleep", ranks=2),
}


def check(run, script, example):
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == (example.cause, example.culprits), run.stderr
    source = Path(script).read_text().splitlines()
    assert any(example.line in source[number - 1] for number in lines_of(run.finding)), run.stderr


@pytest.mark.parametrize("name", JOBS)
def test_example(box, name):
    example = JOBS[name]
    script = EXAMPLES / f"{name}.py"
    command = torchrun(example.ranks, script) if example.ranks else [PYTHON, script]
    options = ["--on-hang", "stop", "--patience", "10"]
    if example.cause == "busy_loop":
        options += ["--max-quiet", "30"]
    check(box.run(*command, options=options), script, example)


def test_a_rank_that_exits(box):
    script = EXAMPLES / "exit_on_bad_shard.py"
    run = box.run(*from_a_shell_loop(3, script), options=["--on-hang", "stop", "--patience", "10"])
    check(run, script, Example("rank_died", [2], "dist.all_reduce"))


def test_a_rank_that_is_suspended(box):
    script = EXAMPLES / "plain_training.py"
    run = box.run(*torchrun(3, script), options=["--on-hang", "stop", "--patience", "10"])
    run.wait_for_text(" is process ", times=3)
    os.kill(int(re.search(r"rank 1 is process (\d+)\.", run.stdout)[1]), signal.SIGSTOP)
    check(run, script, Example("rank_stopped", [1], ""))
