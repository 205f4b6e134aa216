"""Whether a side thread computes does not depend on how crowded the machine is."""

import pytest

from whyhang.collect.counters import Counters
from whyhang.collect.work import has_computed
from whyhang.model import Thread


@pytest.mark.parametrize(
    ("running_s", "runnable_s", "wakeups", "computes"),
    [
        pytest.param(0.22, 0.0, 90, True, id="a writer"),
        pytest.param(0.15, 0.5, 68, True, id="a writer that waits for a core"),
        pytest.param(0.01, 0.6, 200, False, id="a poller that waits for a core"),
        pytest.param(0.008, 0.04, 8, False, id="a monitor that waits for a core"),
    ],
)
def test_a_side_thread(running_s, runnable_s, wakeups, computes):
    change = Counters(running_s, runnable_s, wakeups, 0, 0, 0, 0, 0.0)
    assert has_computed(Thread(), change, window_s=2.0) is computes
