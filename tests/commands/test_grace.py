"""What keeps a job that was asked to end alive, on a made-up clock."""

import pytest

from whyhang.supervise.effort import Effort
from whyhang.supervise.grace import Grace

PID = 7


def seconds_until_over(grace, effort_at):
    for second in range(1, 1000):
        grace.note(1, {PID: effort_at(second)})
        if grace.is_over:
            return second
    return None


@pytest.mark.parametrize(
    ("effort", "spinning", "seconds"),
    [
        (Effort.NONE, (), 5),
        (Effort.UNCLEAR, (), 64),
        (Effort.UNCLEAR, (PID,), 14),
        (Effort.SAVING, (), None),
        (Effort.SAVING, (PID,), None),
    ],
)
def test_only_saving_is_waited_for_without_end(effort, spinning, seconds):
    assert seconds_until_over(Grace(5, spinning), lambda second: effort) == seconds


def test_each_write_earns_more_time_to_compute():
    assert seconds_until_over(Grace(5), lambda second: Effort.UNCLEAR if second % 50 else Effort.SAVING) is None


def test_the_grace_counts_from_the_last_work():
    assert seconds_until_over(Grace(5), lambda second: Effort.SAVING if second <= 100 else Effort.NONE) == 105
