"""The real paths: NCCL, its Flight Recorder and watchdog, NVML, RAS and the CUDA allocator."""

import subprocess
from pathlib import Path

import pytest
from harness import PYTHON, free_port, lines_of, marked_lines

from whyhang.model.storage import SUFFIX, load

pytestmark = pytest.mark.gpu
JOB = Path(__file__).with_name("nccl_job.py")
RANKS = 3


@pytest.fixture(scope="module", autouse=True)
def _needs_a_gpu():
    if subprocess.run([PYTHON, "-c", "import torch; assert torch.cuda.is_available()"], capture_output=True).returncode:
        pytest.skip("NOT TESTED: this torch sees no NVIDIA GPU")


def job(fault):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", RANKS, *meeting, JOB, fault]


def marks(fault):
    lines = JOB.read_text().splitlines()
    return {number for number in marked_lines(JOB) if fault in lines[number - 1].partition("# <-")[2].split()}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("skipped", "collective_mismatch"),
        ("uneven", "uneven_work"),
        ("out-of-memory", "swallowed_exception"),
        ("blocked", "lock_deadlock"),
        ("stopped", "rank_stopped"),
    ],
)
def test_the_culprit_is_named(box, fault, cause):
    run = box.run(*job(fault), options=["--on-hang", "stop", "--patience", "8"])
    assert run.status == 124, run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == (cause, [1]), run.stderr
    assert not marks(fault) or marks(fault) & set(lines_of(run.finding)), run.stderr
    evidence = load(next(box.runs.glob(f"*/*{SUFFIX}")))
    assert evidence.machines[0].gpus[0].power_w
    assert any(p.history and p.history.source == "flight_recorder" and p.uses_gpu for p in evidence.processes)
    assert not box.living()


def test_a_rank_that_computes_on_its_gpu_is_slow(box):
    run = box.run(*job("slow"), options=["--on-hang", "stop", "--patience", "8"])
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
    assert {recovery["reported_as"] for recovery in run.report["recoveries"]} == {"slow"}, run.stderr


def test_a_job_that_its_watchdog_kills_was_hung(box):
    run = box.run(*job("time-out"), options=["--patience", "1h"], env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"})
    assert run.status not in (0, 124)
    assert (run.report["verdict"], run.finding["culprit_ranks"]) == ("hung", [1]), run.stderr
    assert marks("time-out") & set(lines_of(run.finding))
    dumps = box.whyhang("explain", next(box.runs.glob("*/dumps")))
    assert (dumps.status, dumps.finding["culprit_ranks"]) == (1, [1]), dumps.stdout
    log = box.whyhang("explain", box.write("job.log", "\n".join(x for x in run.stderr.splitlines() if "[" in x[:1])))
    assert (log.status, log.report["verdict"]) == (1, "hung"), log.stdout
    assert log.finding["culprit_ranks"] in ([], [1]), log.stdout


def test_attach_names_a_blocked_rank(box):
    started = box.start(*job("blocked"))
    started.wait_for_text("11 ", times=RANKS)
    attach = box.whyhang("attach", started.pid, "--patience", "6")
    assert (attach.status, attach.finding["culprit_ranks"]) == (1, [1]), attach.stdout
    assert started.popen.poll() is None


def test_the_doctor_completes_a_collective(box):
    doctor = box.whyhang("doctor", "--python", PYTHON).wait()
    checks = {check["id"]: check for check in doctor.report["checks"]}
    assert checks["trial_nccl"]["status"] == checks["driver"]["status"] == "ok", doctor.stdout
    assert "NCCL 2." in checks["versions"]["finding"]
    assert doctor.status == 0, doctor.stdout
