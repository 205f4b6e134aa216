"""Logs that the installed torch writes, with gloo."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from whyhang.analysis.diagnose import diagnose
from whyhang.readers.logs import read_logs

JOB = Path(__file__).parent / "jobs" / "faulty.py"
LAUNCHERS = {
    "torchrun": [
        *("-m", "torch.distributed.run", "--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        "--local-addr=127.0.0.1",
    ],
    "spawn": [],
}
DEADLINE_S = 180
EITHER = pytest.mark.parametrize("launcher", ["torchrun", pytest.param("spawn", marks=pytest.mark.extended)])


def explain_run(folder, launcher, fault, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    log = folder / "job.log"
    with log.open("wb") as output:
        job = subprocess.Popen(
            [sys.executable, *LAUNCHERS[launcher], JOB, fault],
            cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
    family = [psutil.Process(job.pid)]
    try:
        if fault == "interrupted":
            deadline = time.monotonic() + DEADLINE_S
            while not (folder / "stuck").exists() or "step 3" not in log.read_text():
                assert time.monotonic() < deadline and job.poll() is None, log.read_text()
                time.sleep(0.05)
            family += family[0].children(recursive=True)
            os.killpg(job.pid, signal.SIGINT)
        job.wait(DEADLINE_S)
    finally:
        if job.poll() is None:
            family += family[0].children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
    print(log.read_text())
    return diagnose(read_logs([log]))


@EITHER
def test_a_time_out_is_a_hang_of_the_rank_that_reports_none(tmp_path, launcher):
    diagnosis = explain_run(tmp_path, launcher, "stuck")
    first = diagnosis.findings[0]
    assert diagnosis.verdict == "hung"
    assert "all_reduce" in first.summary
    # The launcher may end the second waiter before it has written its error; then nobody can be singled out.
    assert first.culprit_ranks == ((1,) if first.waiting_ranks == (0, 2) else ())


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_killed_rank_is_named(tmp_path, launcher):
    diagnosis = explain_run(tmp_path, launcher, "killed")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause) == ("failed", "rank_died")
    assert first.culprit_ranks == (1,)
    assert "SIGKILL" in first.summary


@EITHER
def test_the_rank_that_aborts_on_a_mismatch_is_not_blamed(tmp_path, launcher):
    diagnosis = explain_run(tmp_path, launcher, "mismatch")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.culprit_ranks) == ("failed", "collective_mismatch", ())


def test_ctrl_c_under_torchrun_shows_where_the_odd_rank_was(tmp_path):
    first = explain_run(tmp_path, "torchrun", "interrupted").findings[0]
    assert set(first.culprit_ranks) <= {1}
    assert "go_wrong" in " ".join(first.evidence)


@pytest.mark.extended
def test_ctrl_c_under_spawn_shows_only_the_launcher(tmp_path):
    diagnosis = explain_run(tmp_path, "spawn", "interrupted")
    assert (diagnosis.verdict, diagnosis.findings[0].culprit_ranks) == ("unknown", ())
    assert "launcher" in diagnosis.findings[0].summary


def test_a_slow_rank_leaves_a_healthy_log(tmp_path):
    diagnosis = explain_run(tmp_path, "torchrun", "slow")
    assert (diagnosis.verdict, diagnosis.findings, diagnosis.step) == ("healthy", (), 7)


@pytest.mark.extended
@EITHER
def test_an_error_is_told_from_its_echoes(tmp_path, launcher):
    diagnosis = explain_run(tmp_path, launcher, "raises")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.culprit_ranks) == ("failed", "rank_died", (1,))
    assert first.went_wrong_at.function == "go_wrong"


@pytest.mark.extended
def test_an_echo_that_is_all_that_spawn_prints_blames_nobody(tmp_path):
    diagnosis = explain_run(tmp_path, "spawn", "raises", ECHO_FIRST="1")
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.culprit_ranks) == ("failed", "rank_died", ())


@pytest.mark.extended
def test_the_detail_report_singles_out_the_odd_size(tmp_path):
    first = explain_run(tmp_path, "torchrun", "mismatch", TORCH_DISTRIBUTED_DEBUG="DETAIL").findings[0]
    assert first.cause == "collective_mismatch"
    assert set(first.culprit_ranks) <= {1}
    assert "[600]" in first.summary
