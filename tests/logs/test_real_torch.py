"""Logs that the installed torch writes, with gloo. Each job runs under whyhang, which must not disagree."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import PYTHON

from whyhang.diagnosing import diagnose
from whyhang.readers.logs import read_logs

JOB = Path(__file__).parent / "jobs" / "faulty.py"
LAUNCHERS = {
    "torchrun": [
        *("-m", "torch.distributed.run", "--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        "--local-addr=127.0.0.1",
    ],
    "spawn": [],
}
EITHER = pytest.mark.parametrize("launcher", LAUNCHERS)
pytestmark = pytest.mark.extended


def has_counted_a_collective(box):
    return any(re.search('"collectives": [1-9]', path.read_text()) for path in box.folder.glob("tmp/*/*.status"))


def explain_run(box, launcher, fault, **variables):
    log = box.write("job.log", "")
    command = ("sh", "-c", 'exec "$@" > job.log 2>&1', "sh", PYTHON, *LAUNCHERS[launcher], JOB, fault)
    run = box.run(*command, options=(), env=variables)
    if fault == "interrupted":
        run.wait_until(lambda: (box.folder / "stuck").exists() and "step 3" in log.read_text(), "the hang")
        run.wait_until(lambda: has_counted_a_collective(box), "a probe's count, which trails by half a second")
        os.killpg(run.pid, signal.SIGINT)
    run.wait()
    print(log.read_text(), run.stderr)
    diagnosis = diagnose(read_logs([log]))
    for finding in run.report["findings"][:1]:
        assert set(finding["culprit_ranks"]) <= {1}
    return diagnosis


@EITHER
def test_a_time_out_is_a_hang_of_the_rank_that_reports_none(box, launcher):
    diagnosis = explain_run(box, launcher, "stuck")
    first = diagnosis.findings[0]
    assert diagnosis.verdict == "hung"
    assert "all_reduce" in first.summary
    # The launcher may end the second waiter before it has written its error; then nobody can be singled out.
    assert first.culprit_ranks == ((1,) if first.waiting_ranks == (0, 2) else ())


@EITHER
def test_a_killed_rank_is_named(box, launcher):
    diagnosis = explain_run(box, launcher, "killed")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause) == ("failed", "rank_died")
    assert first.culprit_ranks == (1,)
    assert "SIGKILL" in first.summary


@EITHER
def test_the_rank_that_aborts_on_a_mismatch_is_not_blamed(box, launcher):
    diagnosis = explain_run(box, launcher, "mismatch")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.culprit_ranks) == ("failed", "collective_mismatch", ())


def test_ctrl_c_under_torchrun_shows_where_the_odd_rank_was(box):
    first = explain_run(box, "torchrun", "interrupted").findings[0]
    assert set(first.culprit_ranks) <= {1}
    assert "go_wrong" in " ".join(first.evidence)


def test_ctrl_c_under_spawn_shows_only_the_launcher(box):
    diagnosis = explain_run(box, "spawn", "interrupted")
    assert (diagnosis.verdict, diagnosis.findings[0].culprit_ranks) == ("unknown", ())
    assert "launcher" in diagnosis.findings[0].summary


def test_a_slow_rank_leaves_a_healthy_log(box):
    diagnosis = explain_run(box, "torchrun", "slow")
    assert (diagnosis.verdict, diagnosis.findings, diagnosis.step) == ("healthy", (), 7)


@EITHER
def test_an_error_is_told_from_its_echoes(box, launcher):
    diagnosis = explain_run(box, launcher, "raises")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.culprit_ranks) == ("failed", "rank_died", (1,))
    assert first.went_wrong_at.function == "go_wrong"


def test_an_echo_that_is_all_that_spawn_prints_blames_nobody(box):
    diagnosis = explain_run(box, "spawn", "raises", ECHO_FIRST="1")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.culprit_ranks) == ("failed", "rank_died", ())


def test_a_script_that_refuses_the_launchers_argument(box):
    script = box.write("fit.py", "import argparse\nargparse.ArgumentParser().parse_args()")
    job = box.start(PYTHON, "-m", "torch.distributed.launch", *LAUNCHERS["torchrun"][2:], script)
    assert job.status == 1
    first = diagnose(read_logs([box.write("job.log", job.stderr)])).findings[0]
    assert first.cause == "rank_died"
    assert "unrecognized arguments: --local-rank" in first.summary
    assert "LOCAL_RANK" in first.next_steps[0]


def test_a_closed_terminal_blames_nobody(box):
    job = box.start(PYTHON, *LAUNCHERS["torchrun"], JOB, "interrupted")
    job.wait_until((box.folder / "stuck").exists, "the start")
    os.kill(job.pid, signal.SIGHUP)
    job.wait()
    first = diagnose(read_logs([box.write("job.log", job.stderr)])).findings[0]
    assert (first.cause, first.culprit_ranks) == ("unknown", ())
    assert "terminal" in first.summary


def test_the_detail_report_singles_out_the_odd_size(box):
    first = explain_run(box, "torchrun", "mismatch", TORCH_DISTRIBUTED_DEBUG="DETAIL").findings[0]
    assert first.cause == "collective_mismatch"
    assert set(first.culprit_ranks) <= {1}
    assert "[600]" in first.summary
