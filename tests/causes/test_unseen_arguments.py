"""Ranks that disagree on what no record holds: a key in the store, the root of a broadcast."""

import pytest
from harness import BIN, JOBS, lines_of, marked_lines

TORCHRUN = (BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
JOB = f"""
    import sys
    sys.path.insert(0, {str(JOBS)!r})
    from common import *

    def main(rank):
        train()
        work(SLOW_S * (HEALTHY and rank == 0))
        shared = dist.distributed_c10d._get_default_store()
        if "key" in sys.argv and rank == 0:
            shared.set("best_loss" if HEALTHY else "best", "1")
        elif "key" in sys.argv:
            best = float(shared.get("best_loss"))  # <-
        dist.broadcast(torch.ones(4), src=0 if HEALTHY else 1 - rank)  # <-

    launch(main, 2)
"""


@pytest.mark.parametrize(
    ("what", "patience", "culprits", "advice"),
    [("key", "20", [1], "should set this key"), ("root", "4", [], "the same `src` or `dst`")],
)
def test_the_hang_is_named_whatever_the_launcher_sends_to_the_store(box, what, patience, culprits, advice):
    """Torchrun's keep-alives add up to enough bytes only once the captures are some seconds apart."""
    job = box.write("job.py", JOB)
    run = box.run(*TORCHRUN, job, what, options=["--on-hang", "stop", "--patience", patience])
    assert (run.status, run.finding["culprit_ranks"]) == (124, culprits), run.stderr
    assert set(lines_of(run.finding)) & set(marked_lines(job))
    assert "pt_tcpstore" not in run.stderr
    assert advice in run.finding["next_steps"][0]


def test_its_twin_is_only_slow(box):
    run = box.run(*TORCHRUN, box.write("job.py", JOB), "key", "healthy")
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
