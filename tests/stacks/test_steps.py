"""The step in a report is the one that the user would count."""

import pytest
from harness import PYTHON, python_of

JOB = """
    import torch

    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups[0]["params"], {})
            self.inner = inner

        def step(self):
            self.inner.step()

    optimizer = Lookahead(torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1))
    for _ in range(7):
        optimizer.step()
    raise ValueError
"""


@pytest.mark.parametrize("stack", [None, "torch-1.3"])
def test_an_optimizer_inside_another_counts_once(box, stack):
    run = box.run(python_of(stack) if stack else PYTHON, box.write("job.py", JOB), options=[])
    assert (run.status, run.report["step"]) == (1, 7), run.stderr
