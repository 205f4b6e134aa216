"""An error anywhere in a job is shown. It leads the finding only where the wait could be for what it ended."""

from pathlib import Path

import pytest
from harness import JOBS, PYTHON

SCRIPT = Path(__file__).parent / "jobs" / "incidents.py"
ENVIRONMENT = {"PYTHONPATH": str(JOBS)}

AWAITED = {
    "dead_replica": ("swallowed_exception", [], "the prompt is too long", "Close the child's end"),
    "unread_pool_result": ("swallowed_exception", [], "KeyError ('reward')", "Fix that error"),
    "failed_actor": ("swallowed_exception", [1], "KeyError ('banded')", "Fix that error"),
    "unpicklable_batch": ("swallowed_exception", [], "cannot pickle 'generator'", "before the item is pickled"),
    "unpicklable_result": ("swallowed_exception", [], "cannot pickle 'generator'", "before the item is pickled"),
    "helper_gave_up": ("swallowed_exception", [], "ran out of memory", "have its handler tell"),
    "killed_pool_worker": ("rank_died", [], "SIGKILL", "a Pool never notices"),
    "dead_thread_beside_a_bystander": ("swallowed_exception", [], "shard 3 is truncated", "Fix that error"),
}
"""Each job's cause, culprits, words of its summary, and words of its next steps."""

BESIDE = {
    "thread_beside_an_event": ("lock_deadlock", [], "the dashboard refuses us"),
    "child_beside_an_event": ("lock_deadlock", [], "the dashboard refuses us"),
    "child_beside_a_mute_tool": ("rank_stuck", [], "the dashboard refuses us"),
    "future_beside_a_lock": ("lock_deadlock", [], "the dashboard refuses us"),
    "read_future_beside_a_queue": ("lock_deadlock", [], "is handling PermissionError"),
    "tool_beside_a_shared_queue": ("blocked_io", [], "(false) exited with status 1"),
    "thread_beside_a_mismatch": ("collective_mismatch", [2], "rank 0 had PermissionError"),
    "finalizer_in_a_fork": ("lock_deadlock", [], "runs in a finalizer"),
    "recomputed_collective": ("collective_mismatch", [1], "activation checkpointing repeats"),
}
"""Each job's cause, culprits, and words of its evidence."""


def finding_of(box, job):
    run = box.run(PYTHON, SCRIPT, job, env=ENVIRONMENT)
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    return run.finding


@pytest.mark.parametrize("job", AWAITED)
def test_it_leads(box, job):
    cause, culprits, summary, advice = AWAITED[job]
    finding = finding_of(box, job)
    assert (finding["cause"], finding["culprit_ranks"]) == (cause, culprits), finding
    assert summary in finding["summary"]
    assert advice in " ".join(finding["next_steps"])


@pytest.mark.parametrize("job", AWAITED)
def test_its_twin_is_only_slow(box, job):
    run = box.run(PYTHON, SCRIPT, job, "healthy", env=ENVIRONMENT)
    assert (run.status, run.report["verdict"], run.report["findings"]) == (0, "healthy", []), run.stderr


@pytest.mark.parametrize("job", BESIDE)
def test_it_is_only_shown(box, job):
    cause, culprits, evidence = BESIDE[job]
    finding = finding_of(box, job)
    assert (finding["cause"], finding["culprit_ranks"]) == (cause, culprits), finding
    assert evidence in " ".join(finding["evidence"])
    assert "Fix that error" not in " ".join(finding["next_steps"])


def test_an_error_that_the_job_often_got_over_is_left_out(box):
    finding = finding_of(box, "routine_errors_beside_a_queue")
    assert finding["cause"] == "lock_deadlock"
    assert "PermissionError" not in str(finding)
