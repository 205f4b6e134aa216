"""Where a sample happens to catch a thread must not decide whether it works."""

import pytest

from whyhang.collect.activity import Counters, Meter
from whyhang.model.code import Frame
from whyhang.model.process import Syscall, Thread

C10D = Frame("/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce")
CAUGHT = {
    "awake": ((Frame("job.py", 1, "beat"),), None),
    "reducing": ((C10D, Frame("job.py", 1, "beat")), Syscall("futex")),
    "asleep": ((Frame("job.py", 2, "beat"),), Syscall("sleep")),
    "elsewhere": ((Frame("job.py", 3, "beat"),), Syscall("sleep")),
}


@pytest.mark.parametrize(
    ("samples", "main", "still_for_s"),
    [
        ("asleep reducing asleep", False, 2),
        ("reducing asleep asleep", False, 2),
        ("awake asleep reducing", False, 2),
        ("asleep elsewhere elsewhere", False, 1),
        ("asleep reducing asleep", True, 1),
    ],
)
def test_only_a_new_resting_place_is_a_sign_of_work(samples, main, still_for_s):
    meter, counters = Meter(), {1: Counters._make([0] * len(Counters._fields))}
    for now, sample in enumerate(samples.split()):
        stack, call = CAUGHT[sample]
        (thread,) = meter.measure(now, [Thread(stack, tid=1, main=main, syscall=call)], counters, {}, {}, {}, False)
    assert thread.activity.still_for_s == still_for_s
