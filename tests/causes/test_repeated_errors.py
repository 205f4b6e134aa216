"""Which message is kept of the errors that one line raises."""

import pytest
from harness import PYTHON, python_of, torchrun

BAD_SAMPLES = """
    import sys, time, torch, torch.distributed as dist

    class Model(torch.nn.Module):
        def forward(self, sample):
            raise ValueError(f"sample {sample} is corrupt")

    dist.init_process_group("gloo")
    for sample in range(int(sys.argv[1])):
        try:
            Model()(f"early-{sample}")
        except ValueError:
            pass
    time.sleep(0.2)
    dist.barrier()
    try:
        if dist.get_rank() == 1:
            Model()("last")
        dist.all_reduce(torch.ones(3))
    except ValueError:
        dist.barrier()
"""
RETRIES = """
    import datetime, threading, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=1))
    for attempt in range(3 * dist.get_rank()):
        try:
            dist.recv(torch.ones(3), 0, group)
        except RuntimeError as error:
            print("failed:", error)
    threading.Event().wait()
"""


def command(environment, script, *arguments):
    python = python_of(environment) if environment else PYTHON
    return python, "-m", "torch.distributed.run", *torchrun(2, script, *arguments)[1:]


def saved_evidence(box):
    (file,) = box.runs.glob("*/*.evidence.json")
    return file.read_text()


@pytest.mark.parametrize(("environment", "earlier"), [(None, 1), ("python-3.12", 1), ("python-3.12", 50)])
def test_the_report_quotes_the_latest(box, environment, earlier):
    run = box.run(*command(environment, box.write("job.py", BAD_SAMPLES), earlier))
    assert (run.status, run.finding["culprit_ranks"]) == (124, [1]), run.stderr
    assert "sample last is corrupt" in run.stderr


def test_a_time_out_is_kept_over_the_errors_that_follow_from_it(box):
    run = box.run(*command("python-3.12", box.write("job.py", RETRIES))).wait()
    assert "pair closure" in run.stdout
    assert "Timed out waiting" in saved_evidence(box)
