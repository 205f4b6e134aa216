"""What a new user sees."""

import re
import signal

import pytest
from harness import PYTHON, ROOT, torchrun

EXAMPLE = ROOT / "examples" / "train.py"
TRAINS = """
    import os, time, torch
    while not os.path.exists("go"):
        torch.ones(1, requires_grad=True).backward()
        time.sleep(0.05)
"""
PAUSES = """
    import time, torch

    def work():
        end = time.monotonic() + 4.5
        while time.monotonic() < end:
            sum(range(1000))
            sum(range(1001))

    for epoch in range(3):
        torch.ones(1, requires_grad=True).backward()
        work()
"""


@pytest.mark.parametrize("policy", ["stop", "report"])
def test_the_last_screen_is_the_answer_and_the_jobs_output_is_all_there(box, policy):
    run = box.run(*torchrun(3, EXAMPLE), options=["--on-hang", policy], env={"COLUMNS": "110"})
    if policy == "report":
        run.wait_for_text("The job is still running.")
        run.popen.send_signal(signal.SIGINT)
    assert run.status == 124
    before, _, last = run.stderr.rpartition("whyhang: HUNG at step 13")
    assert "SignalException" in before and "step 12 loss" in run.stdout
    assert "Rank 1 skipped" in last and "Traceback" not in last and len(last.splitlines()) < 24


def test_an_overwritten_pythonpath_is_told_of_while_the_job_is_healthy(box):
    run = box.run("sh", "-c", f"PYTHONPATH=. {PYTHON} {box.write('job.py', TRAINS)}", options=())
    run.wait_for_text("without the probe: PYTHONPATH was overwritten")
    box.write("go", "")
    assert run.status == 0 and "PYTHONPATH=.:$PYTHONPATH" in run.stderr
    assert len(re.findall("^whyhang: ", run.stderr, re.M)) == 2


def test_a_slow_import_of_torch_and_a_ranks_helper_are_not(box):
    slowly = """
        import os, subprocess, sys, time

        class Slow:
            def find_spec(self, name, *_):
                time.sleep(3 * (name == "torch.hub"))

        sys.meta_path.insert(1, Slow())
        import torch

        torch.ones(1, requires_grad=True).backward()
        time.sleep(1)
        subprocess.run([sys.executable, "-I", "-c", "import torch, time; time.sleep(5)"])
    """
    run = box.run(PYTHON, box.write("job.py", slowly), options=())
    assert (run.status, re.findall("^whyhang: .*", run.stderr, re.M)) == (0, ["whyhang: No hang."])


def test_a_slow_stall_that_comes_back_is_told_once_and_briefly_with_no_summary_line(box):
    as_one_node = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "PET_NNODES": "2"}
    run = box.run(PYTHON, box.write("job.py", PAUSES), options=["--patience", "3"], env=as_one_node)
    assert run.status == 0
    (notice,) = [text for text in run.stderr.split("whyhang: ") if "in work" in text]
    assert notice.startswith("SLOW") and len(notice.strip().splitlines()) <= 9 and "summary" not in run.stderr


def test_the_log_of_a_run_leads_to_its_evidence_and_not_back_to_run(box):
    run = box.run(PYTHON, "-c", "import torch, os; print('step 1 loss 0.5', flush=True); os.abort()").wait()
    explained = box.whyhang("explain", box.write("job.log", run.stdout + run.stderr)).wait()
    assert "whyhang run" not in explained.stdout and 'after "Evidence:"' in explained.stdout


def test_a_log_leads_to_no_evidence_outside_the_users_own_folder(box):
    elsewhere = box.run(PYTHON, "-c", "1 / 0", options=["--dir", "elsewhere"]).wait()
    (file,) = (box.folder / "elsewhere").glob("*/*.evidence.json")
    pointer = f"Evidence: {file.parent} (node {file.name.removesuffix('.evidence.json')})"
    log = box.write("job.log", f"step 1 loss 0.5\nwhyhang: FAILED.\n{pointer}\n")
    assert "ZeroDivisionError" not in box.whyhang("explain", log).wait().stdout
    assert box.whyhang("explain", "--dir", "elsewhere", log).wait().finding == elsewhere.finding
