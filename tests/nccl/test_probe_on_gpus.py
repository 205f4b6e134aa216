"""The probe never disturbs the GPU. Real jobs under `whyhang run`, with stand-ins for NCCL and CUDA."""

import shutil
import subprocess
from pathlib import Path

import pytest
from harness import PYTHON

from whyhang.model.storage import SUFFIX, load

HERE = Path(__file__).parent
PRELUDE = """
import os, threading, time, torch, torch.distributed as dist
import pretend_cuda
from queued_backend import launch

def reduce():
    dist.all_reduce(value := torch.ones(1))
    value.item()

def wait_for(name):
    while not os.path.exists(name):
        torch.ones(200, 200) @ torch.ones(200, 200)
"""


def start(box, body, ranks=2, options=("--on-hang", "stop", "--patience", "4"), **variables):
    library = box.folder / "site-packages"
    library.mkdir()
    for file in ("recorder.py", "jobs/queued_backend.py", "jobs/pretend_cuda.py"):
        shutil.copy(HERE / file, library)
    script = box.write(
        "job.py", f"{PRELUDE}\npretend_cuda.watch_dumps()\ndef main(rank):{body}\nlaunch(main, {ranks})\n"
    )
    box.write("uses", "")
    settings = {"PYTHONPATH": str(library), "QUEUED_FILE": str(box.folder / "queues")}
    return box.run(PYTHON, script, options=options, env=settings | variables)


def uses(box):
    return set((box.folder / "uses").read_text().splitlines())


def is_waited_for(run, rank):
    return any(finding["culprit_ranks"] == [rank] for finding in run.report.get("findings", [])[:1])


@pytest.mark.extended
def test_nothing_is_asked_of_cuda_during_a_capture_and_no_entries_after_one_until_the_job_is_hung(box):
    body = """
        reduce()
        if rank == 1:
            graph = pretend_cuda.graph()
            pretend_cuda.start()
            graph.capture_begin()
            print("capturing", flush=True)
            wait_for("end the capture")
            graph.capture_end()
            threading.Event().wait()
        pretend_cuda.note = print
        reduce()
    """
    run = start(box, body)
    run.wait_for_text("capturing")
    box.write("uses", "")
    run.wait_until(lambda: is_waited_for(run, 1), "the notice")
    assert (run.report["verdict"], uses(box)) == ("slow", set())
    box.write("end the capture", "")
    assert (run.status, run.finding["culprit_ranks"], uses(box)) == (124, [1], {"entries"}), run.stderr
    assert "nothing records the replay of a CUDA graph" in [gap["why"] for gap in run.report["gaps"]]


@pytest.mark.extended
def test_under_blocking_wait_the_recorder_is_never_dumped_and_the_probe_has_the_history(box):
    body = """
        for step in range(8):
            if (rank, step) != (1, 5):
                reduce()
            dist.barrier()
    """
    run = start(box, body, 3, TORCH_NCCL_BLOCKING_WAIT="1")
    assert (run.status, run.finding["cause"], run.finding["culprit_ranks"]) == (124, "collective_mismatch", [1])
    assert uses(box) == set()
    assert "Rerun without TORCH_NCCL_BLOCKING_WAIT=1." in [gap["remedy"] for gap in run.report["gaps"]]


@pytest.mark.extended
def test_a_dump_path_that_a_framework_sets_after_importing_torch_wins(box):
    script = """
        import os, torch, torch.distributed as dist

        torch._C._distributed_c10d._dump_nccl_trace = torch._C._distributed_c10d._dump_fr_trace
        print(os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", "/its/own"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(os.environ["TORCH_FR_DUMP_TEMP_FILE"])
    """
    assert box.run(PYTHON, box.write("job.py", script)).wait().stdout.split() == ["/its/own"] * 2


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for NVML needs a C compiler")
@pytest.mark.extended
def test_a_gpu_is_known_by_its_uuid_and_the_probes_thread_asks_cuda_nothing(box):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", box.folder / "libnvidia-ml.so.1", HERE / "fake_nvml.c"], check=True)
    body = """
        pretend_cuda.start()
        reduce()
        wait_for("for ever")
    """
    run = start(box, body, 1, ("--on-hang", "stop", "--max-quiet", "8"), LD_LIBRARY_PATH=str(box.folder), FAKE_NVML="")
    assert run.status == 124, run.stderr
    (rank,) = (p for p in load(next(box.runs.glob(f"*/*{SUFFIX}"))).processes if p.rank == 0)
    assert 1 in rank.devices
    assert uses(box) == {"entries"}


@pytest.mark.parametrize(("loop", "resumes"), [("while True: spin(1 << 26)", True), ("spin(1 << 62)", False)])
@pytest.mark.extended
def test_a_host_that_gets_past_its_waits_on_one_line_is_told_from_one_that_does_not(box, loop, resumes):
    body = f"""
        import hashlib
        pretend_cuda.start()
        reduce()
        spin = lambda size: hashlib.pbkdf2_hmac("sha1", b"", b"", min(size >> 10, (1 << 31) - 1))
        {loop}
    """
    run = start(box, body, 1, ("--on-hang", "stop", "--max-quiet", "8"))
    assert run.status == 124, run.stderr
    (rank,) = (p for p in load(next(box.runs.glob(f"*/*{SUFFIX}"))).processes if p.rank == 0)
    assert (rank.gpu_worked_ago_s is not None and rank.gpu_worked_ago_s < 2) is resumes


@pytest.mark.core(cause="gpu_fault")
def test_a_job_that_fails_on_a_lost_gpu_is_not_told_to_fix_its_error(box):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", box.folder / "libnvidia-ml.so.1", HERE / "fake_nvml.c"], check=True)
    body = """
        pretend_cuda.start()
        reduce()
        torch._check(False, lambda: "CUDA error: unspecified launch failure")
    """
    run = start(box, body, 1, (), LD_LIBRARY_PATH=str(box.folder), FAKE_NVML="lost").wait()
    assert (run.report["verdict"], run.finding["cause"], run.finding["culprit_ranks"]) == ("failed", "gpu_fault", [0])
    assert run.finding["next_steps"][0].startswith("Reboot the host"), run.stderr
