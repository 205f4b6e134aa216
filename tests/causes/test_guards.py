"""The branch that a report names is read whole, and a setting may differ between ranks."""

import pytest
from harness import JOBS, PYTHON

JOB = """
    import sys, types
    sys.path.insert(0, {jobs!r})
    from common import *

    def main(rank):
        cfg = types.SimpleNamespace(writes_samples=rank == 0, share=True, milestone=9)
        for step in range(20):
            dist.all_reduce(torch.ones(4))
            if (
                cfg.share
                and {test}
                and step == cfg.milestone
            ):
                dist.broadcast(torch.ones(4), 0)

    launch(main, 2)
"""


@pytest.mark.parametrize("test", ["rank == 0", "cfg.writes_samples"])
def test_a_wrapped_condition_is_named_whole(box, test):
    run = box.run(PYTHON, box.write("job.py", JOB.format(jobs=str(JOBS), test=test))).wait()
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == ("collective_mismatch", [0]), run.stderr
    assert f"cfg.share and {test}" in " ".join(run.finding["next_steps"]), run.stderr
