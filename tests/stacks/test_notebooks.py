"""A real kernel: at rest it is healthy, and a cell that is stuck is named by its line."""

import subprocess

import psutil
import pytest
from harness import python_of, wait_for
from stacks.checking import JOBS, check_healthy


def start(box, name, *options, **settings):
    env = {"HOME": str(box.folder)}
    limits = ["--on-hang", "stop", "--patience", "4", *options]
    return box.run(python_of("frameworks"), JOBS / "with_notebook.py", name, options=limits, env=env, **settings)


def test_an_idle_kernel_is_healthy_though_its_last_cell_failed(box):
    run, captures = start(box, "idle", stdin=subprocess.PIPE), set()
    run.wait_for_text("between cells")
    request = next(box.folder.glob("tmp/whyhang-*/request"))
    wait_for(lambda: captures.add(request.stat().st_mtime) or max(captures) - min(captures - {0}, default=0) > 12)
    run.popen.stdin.close()
    check_healthy(run)
    assert "at step" not in run.stderr


@pytest.mark.parametrize(
    ("name", "line"), [("stuck", "first_batch = batches.get()"), ("awaiting", "await ready.wait()")]
)
def test_a_stuck_cell_is_named_by_its_source(box, name, line):
    run = start(box, name)
    assert (run.status, run.report["verdict"], run.finding["stuck_at"]["line"]) == (124, "hung", 3), run.stderr
    assert f"cell:3 <module> `{line}`" in " ".join(run.finding["evidence"]), run.stderr


def test_attach_says_that_a_kernel_at_rest_may_be_awaiting_in_a_cell(box):
    env = {"HOME": str(box.folder)}
    job = box.start(python_of("frameworks"), JOBS / "with_notebook.py", "idle", env=env, stdin=subprocess.PIPE)
    job.wait_for_text("between cells")
    look = box.whyhang("attach", psutil.Process(job.pid).children()[0].pid).wait()
    job.popen.stdin.close()
    assert look.report["verdict"] == "healthy", look.stdout
    assert "is between cells, or awaiting in one" in " ".join(look.stdout.split())
