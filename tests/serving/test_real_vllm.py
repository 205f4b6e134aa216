"""A real vLLM with two workers. It takes 4 GB and a minute to start, so each test goes through several troubles."""

import contextlib
import shutil
from pathlib import Path

import psutil
import pytest
from harness import python_of

from whyhang.model.storage import SUFFIX, load

JOB = Path(__file__).with_name("vllm_job")
PATIENCE = ("--patience", "10")


@pytest.fixture
def serve(box):
    """Start the job. Its processes overwrite the variable by which the box would find them, so this ends them."""
    started = []

    def start(*troubles, options=None):
        shutil.copytree(JOB, box.folder, dirs_exist_ok=True)
        command = (python_of("vllm"), "job.py", "http", "2", *troubles)
        started.append(box.start(*command) if options is None else box.run(*command, options=options))
        return started[-1]

    yield start
    for job in started:
        for process in psutil.Process(job.pid).children(recursive=True) if job.popen.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def reach(box, job, trouble):
    job.wait_until((box.folder / f"began-{trouble}").exists, trouble)


def go_on(box):
    (box.folder / "go-on").touch()


def latest_evidence(box):
    return load(max(box.runs.rglob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime))


def test_run_follows_the_steps_the_requests_and_the_workers(box, serve):
    run = serve("scheduler-admits_nothing", "call-count_weights", options=PATIENCE)
    reach(box, run, "scheduler-admits_nothing")
    run.wait_for_verdict("hung")
    parts = [process.serving for process in latest_evidence(box).processes if process.serving]
    assert [part.accepted.count for part in parts if part.accepted] == [1]
    (scheduler,) = [part for part in parts if part.scheduled]
    assert (scheduler.steps, scheduler.scheduled.count) == (32, 1)
    assert scheduler.scheduled.oldest_s >= 10
    assert scheduler.empty_steps > 10

    go_on(box)
    reach(box, run, "call-count_weights")
    run.wait_for_text("Swallowed exception")
    run.wait_until(
        lambda: any(process.errors for process in latest_evidence(box).processes if process.rank), "evidence"
    )
    evidence = latest_evidence(box)
    workers = {process.rank: process for process in evidence.processes if process.rank is not None}
    assert [workers[rank].serving.is_in_call for rank in (0, 1)] == [True, False]
    assert [(error.type, error.stack[0].function) for error in workers[1].errors] == [("KeyError", "count_weights")]
    of_layers = max(workers[0].history.groups, key=lambda log: log.issued or 0)  # On shared memory, or else on gloo.
    assert workers[1].history.group(of_layers.name).issued == of_layers.issued > 0
    assert not [gap for gap in evidence.gaps if "vllm" in gap.what]
    assert "without the probe" not in run.stderr


def test_attach_tells_rest_and_work_from_a_worker_that_blocks(box, serve):
    job = serve("idle", "busy", "rank1-takes_from_a_queue")
    for trouble in ("idle", "busy"):
        reach(box, job, trouble)
        attach = box.whyhang("attach", job.pid, *PATIENCE)
        assert (attach.status, attach.report["verdict"]) == (0, "healthy"), attach.stdout
        go_on(box)
    reach(box, job, "rank1-takes_from_a_queue")
    attach = box.whyhang("attach", job.pid, *PATIENCE)
    assert attach.status == 1, attach.stdout
    assert (attach.finding["culprit_ranks"], attach.finding["stuck_at"]["function"]) == ([1], "takes_from_a_queue")
