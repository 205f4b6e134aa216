"""A job that shuts the probe out is diagnosed from outside, told how to let it in, and never stopped while healthy."""

import shlex
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import JOBS, PYTHON, ROOT, lines_of, marked_lines

from whyhang.collect import tracing

OVERWRITING = ("sh", "-c", 'PYTHONPATH=. exec "$@"', "sh")
PACKAGES = sysconfig.get_path("purelib")
SKIPPER = """
    import sys
    sys.path.insert(0, {jobs!r})
    import torch, torch.distributed as dist
    from common import launch

    def main(rank):
        for step in range(9):
            if (rank, step) != (2, 5):
                dist.all_reduce(torch.ones(3))  # <-
            dist.barrier()

    launch(main, 3)
"""
NO_TORCH = "import queue\nqueue.Queue().get()\n"
TWO_CAMPS = """
    import sys
    sys.path.insert(0, {jobs!r})
    import torch, torch.distributed as dist
    from common import launch

    def main(rank):
        labels = torch.tensor([rank % 2])
        if labels.any():
            dist.all_reduce(torch.ones(3))
        dist.barrier()
        dist.all_gather([torch.ones(1)] * 4, torch.ones(1))

    launch(main, 4)
"""


def missing_history(run):
    return [gap for gap in run.report["gaps"] if "history" in gap["what"]]


def test_the_remedy_lets_the_probe_in(box):
    script = box.write("job.py", SKIPPER.format(jobs=str(JOBS)))
    outside = box.run(*OVERWRITING, PYTHON, script, options=["--on-hang", "stop", "--patience", "2"])
    assert (outside.status, outside.finding["culprit_ranks"]) == (124, [2]), outside.stderr
    assert outside.finding["confidence"] != "proven"
    (gap,) = missing_history(outside)
    assert gap["why"] == "PYTHONPATH was overwritten"
    source, target = shlex.split(gap["remedy"].partition(": cp ")[2])
    assert Path(target).samefile(PACKAGES)

    venv.create(own := box.folder / "own", symlinks=True)  # It borrows our packages, so that ours stay as they are.
    (packages,) = own.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(PACKAGES)
    shutil.copy(source, packages)
    inside = box.run(*OVERWRITING, own / "bin" / "python", "-I", script)
    assert (inside.status, inside.finding["culprit_ranks"], inside.finding["confidence"]) == (124, [2], "proven")
    assert marked_lines(script)[0] in lines_of(inside.finding)
    assert not missing_history(inside)
    alone = box.start(own / "bin" / "python", "-c", "import sys; print('whyhang_boot' in sys.modules)")
    assert (alone.status, alone.stdout, alone.stderr) == (0, "False\n", "")


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        pytest.param(NO_TORCH, "look for its traceback in the log", id="no torch"),
        pytest.param(TWO_CAMPS, "Rerun with the probe in every rank", id="two camps"),
    ],
)
def test_a_job_under_run_is_not_told_to_use_run(box, script, advice):
    job = box.write("job.py", script.format(jobs=str(JOBS)))
    run = box.run(*OVERWRITING, PYTHON, job, options=["--on-hang", "stop", "--patience", "2"])
    assert run.status == 124, run.stderr
    steps = " ".join(run.finding["next_steps"])
    assert advice in steps
    assert "whyhang run" not in steps


def test_the_manual_gives_the_line_that_we_ship():
    shipped = (ROOT / "src/whyhang/probe/boot/whyhang.pth").read_text().strip()
    assert shipped in (ROOT / "docs/safety.md").read_text().splitlines()


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ((PYTHON, "-uI"), "Python was started with -I"),
        (("sh", "-c", 'exec env -i TEST_BOX="$TEST_BOX" "$@"', "sh", PYTHON), "its environment was cleared"),
        (("sh", "-c", 'PYTHONPATH="own:$PYTHONPATH" exec "$@"', "sh", PYTHON), "another sitecustomize"),
    ],
)
def test_the_gap_says_what_shut_it_out(box, command, why):
    box.write("own/sitecustomize.py", "")
    script = box.write("job.py", "import threading, torch\nthreading.Event().wait()\n")
    run = box.run(*command, script, options=["--on-hang", "stop", "--patience", "2"])
    assert (run.status, lines_of(run.finding)) == (124, [2]), run.stderr
    assert why in missing_history(run)[0]["why"]


def test_a_healthy_job_without_the_probe_is_not_stopped(box):
    script = f"""
        import sys, time
        sys.path.insert(0, {str(JOBS)!r})
        import torch, torch.distributed as dist
        from common import launch

        def main(rank):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
            stop, end = torch.zeros(1), time.monotonic() + 10
            while not stop:
                time.sleep(0.05)  # As if it waited for its data.
                model(torch.ones(64, 64)).sum().backward()
                dist.all_reduce(stop.add_(time.monotonic() > end))

        launch(main, 2)
    """
    run = box.run(*OVERWRITING, PYTHON, box.write("job.py", script))
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
    assert "HUNG" not in run.stderr


def test_max_quiet_spares_a_job_without_the_probe_that_only_runs_forward(box):
    script = """
        import time, torch
        model, end = torch.nn.Linear(512, 512), time.monotonic() + 25
        while time.monotonic() < end:
            model(torch.ones(512, 512))
    """
    run = box.run(*OVERWRITING, PYTHON, box.write("job.py", script), options=["--on-hang", "stop", "--max-quiet", "20"])
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr


@pytest.mark.parametrize("scope", ["0", "1", "3"])
@pytest.mark.parametrize("launched", [True, False])
def test_refused_tracing_suggests_run_only_to_a_job_started_without_it(monkeypatch, scope, launched):
    monkeypatch.setattr(tracing, "_may_read", lambda pid: False)
    monkeypatch.setattr(tracing.procfs, "read", lambda path: scope if path.endswith("ptrace_scope") else "")
    monkeypatch.setattr(tracing.os, "geteuid", lambda: 1000)
    assert ("whyhang run" in tracing.tracing_gap(1, launched).remedy) is not launched
