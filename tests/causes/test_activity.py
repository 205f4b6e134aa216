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


@pytest.mark.parametrize(("wakeups", "counted"), [(4, 0), (600, 600)])
def test_our_own_pause_hides_only_the_wakeups_that_it_can_have_caused(wakeups, counted):
    meter, before = Meter(), Counters._make([0] * len(Counters._fields))
    threads = [Thread(tid=1, main=True)]
    meter.measure(0, threads, {1: before}, {}, {}, {}, False)
    meter.was_paused = True
    after = before._replace(running_s=0.005, wakeups=wakeups)
    (thread,) = meter.measure(3, threads, {1: after}, {}, {}, {}, False)
    assert (thread.activity.wakeups, thread.activity.computed_ago_s) == (counted, None)
