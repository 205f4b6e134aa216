"""What is done about a verdict, on a made-up clock."""

import pytest

from whyhang.model import Diagnosis, Stall
from whyhang.supervise.policy import OtherNodes, on_due_stop, on_stopped, on_verdict, stop_due_since

PATIENCE_S = 120


def actions(*captures):
    """Each capture is a time, a verdict and how long nothing has worked."""
    told, done = None, []
    for samples, (now, verdict, idle_s) in enumerate(captures, 2):
        done.append(on_verdict(told, Diagnosis(verdict, idle_for_s=idle_s), Stall(now, samples, PATIENCE_S)))
        told = {"report": verdict, "retract": None}.get(done[-1], told)
    return done


def test_a_hang_is_reported_at_once_and_once():
    assert actions((5, "hung", 5), (6, "hung", 6), (500, "unknown", 500)) == ["report", "wait", "wait"]


def test_slow_work_gets_one_notice_when_patience_runs_out():
    assert actions((119, "slow", 0), (120, "slow", 0), (900, "slow", 0)) == ["wait", "report", "wait"]


def test_work_that_stops_is_reported_again_only_when_that_has_lasted():
    captures = (120, "slow", 0), (200, "unknown", 70), (250, "unknown", 120), (260, "unknown", 130), (270, "hung", 140)
    assert actions(*captures) == ["report", "wait", "report", "wait", "report"]


def test_a_hang_is_retracted_when_work_is_seen():
    assert actions((5, "hung", 5), (9, "slow", 0), (20, "hung", 9)) == ["report", "retract", "report"]


@pytest.mark.parametrize(
    ("on_hang", "hung", "may_stop", "since", "due"),
    [
        ("report", True, True, None, None),
        ("stop", True, False, None, None),
        ("stop", True, True, None, 50),
        ("restart", True, True, 40, 40),
        ("stop", False, True, 40, None),
    ],
)
def test_a_stop_is_due_only_while_the_job_is_hung_and_the_user_asked_for_it(on_hang, hung, may_stop, since, due):
    assert stop_due_since(on_hang, hung, may_stop, since, now=50) == due


def test_a_stop_waits_for_the_other_nodes_but_not_past_the_grace():
    late = OtherNodes(ready=False, grace_s=20)
    assert [on_due_stop(100, now, late) for now in (100, 119, 120)] == ["wait", "wait", "stop"]
    assert on_due_stop(100, 100, late._replace(stopping=True)) == on_due_stop(100, 100, OtherNodes()) == "stop"


@pytest.mark.parametrize(
    ("hangs", "spans_nodes", "action"),
    [
        ("a", False, "restart"),
        ("ab", False, "restart"),
        ("aa", False, "same"),
        ("aba", False, "limit"),
        ("a", True, "nodes"),
    ],
)
def test_restarting_is_given_up(hangs, spans_nodes, action):
    assert on_stopped(hangs, 2, spans_nodes) == action
