"""`attach` takes a rank from the job, or else names the process. The order of the pids says nothing."""

import pytest
from harness import PYTHON

JOB = """
import os, subprocess, sys, time
if len(sys.argv) == 2:
    members = [subprocess.Popen([sys.executable, *sys.argv, number]) for number in "201"]
    print("culprit", members[0].pid, flush=True)
    sys.exit(members[1].wait())
import torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=int(sys.argv[2]), world_size=3)
dist.barrier()
print("ready", flush=True)
if dist.get_rank() == 2:
    time.sleep(600)
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize(("option", "culprits"), [("--id", []), ("--rank", [2])])
def test_the_one_that_sleeps_is_named(box, option, culprits):
    job = box.start(PYTHON, box.write("job.py", JOB), option)
    job.wait_for_text("ready", 3)
    attach = box.whyhang("attach", job.pid, "--patience", "3")
    assert (attach.status, attach.finding["cause"], attach.finding["culprit_ranks"]) == (1, "rank_stuck", culprits), (
        attach.stdout
    )
    assert 11 in [at["line"] for at in (attach.finding["went_wrong_at"], attach.finding["stuck_at"]) if at], (
        attach.stdout
    )
    assert ("Rank 2" if culprits else f"rocess {job.stdout.split()[1]} waits for a sleep") in attach.finding["summary"]
