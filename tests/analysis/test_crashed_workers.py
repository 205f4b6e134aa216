"""A worker that crashed stays in the evidence, whichever signal it died of. One that was told to end does not."""

import signal

import pytest

from whyhang.collect.exited import is_worth_listing
from whyhang.model import Exit, Process


def worker_ended_by(name):
    return Process(pid=7, state="exited", exit=Exit(-signal.Signals[name]))


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"])
def test_a_crashed_worker_is_listed(name):
    assert is_worth_listing(worker_ended_by(name))


def test_a_worker_that_was_told_to_end_is_not():
    assert not is_worth_listing(worker_ended_by("SIGTERM"))
