"""Healthy jobs that were written to fool the rule for a stop are left alone."""

from pathlib import Path

import pytest
from harness import PYTHON

SCRIPT = Path(__file__).with_name("jobs") / "looks_hung.py"
WITHOUT_A_PROOF = [
    "a_list_of_samples",
    "a_list_that_empties",
    "a_counter_in_an_object",
    "a_comprehension",
    "pages_from_a_generator",
    "a_pool_of_graders",
    "a_loop_in_a_task",
    "copies_by_short_children",
    "work_in_bursts",
    "a_mapped_file_and_an_event",
    "a_server_that_waits_for_an_index",
    "a_named_pipe",
    "a_key_from_a_scorer",
    "a_semaphore_of_a_stager",
    "a_time_out_that_a_decorator_catches",
    "a_receive_with_a_limit",
    "zeros_of_two_types",
]


@pytest.mark.parametrize("name", WITHOUT_A_PROOF)
def test_it_is_not_stopped_though_patience_runs_out(box, name):
    run = box.run(PYTHON, SCRIPT, name)
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr


@pytest.mark.xfail(strict=True, reason="it does no more than housekeeping, and no counter shows that it gets on")
@pytest.mark.parametrize("name", ["a_loop_in_a_shell", "a_slow_download"])
def test_it_needs_more_patience(box, name):
    assert box.run(PYTHON, SCRIPT, name).status == 0


@pytest.mark.parametrize(
    "loop",
    [
        "for attempt in itertools.count(): time.sleep(0.3)",
        "while True:\n    for name in ('a', 'b', 'c'):\n        time.sleep(0.3)",
        "tries = 0\nwhile not os.path.exists('ready'):\n    tries += 1\n    time.sleep(0.3)",
    ],
    ids=["counts for ever", "goes through one list again and again", "counts what it does not test"],
)
def test_a_loop_that_gets_nowhere_is_still_stopped(box, loop):
    script = box.write("job.py", f"import itertools, os, time, torch\n{loop}\n")
    run = box.run(PYTHON, script)
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr


def test_a_proof_beside_work_is_reported_and_not_stopped(box):
    run = box.run(PYTHON, SCRIPT, "a_trial_that_deadlocks_beside_the_work", options=["--on-hang", "stop"])
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
    assert "(proven)" in run.stderr
    assert "Something in it works" in run.stderr
