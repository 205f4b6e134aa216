"""Failures added to recorded hangs: which are shown, and which may take the blame."""

import typing

import pytest
from corpus.saved import evidence_of
from msgspec.structs import replace

from whyhang.diagnosing import diagnose
from whyhang.knowledge.python_frames import finalizer_in
from whyhang.knowledge.torch_frames import in_recomputation
from whyhang.model import Error, Exit, Frame, Process
from whyhang.model.process import FailedChild, Reach
from whyhang.report.markdown import render_markdown

UPLOAD = (Frame("/job/metrics.py", 7, "upload"),)
CONDITION = 1000
LONG_AGO_S = 600


def hang(name):
    return evidence_of(f"cases/twins/the_hang_is_named-{name}")


def first_finding(evidence):
    return diagnose(evidence).findings[0]


def text_of(finding):
    return " ".join([finding.summary, *finding.evidence])


def last_progress(evidence):
    return evidence.taken_at - evidence.stall.quiet_for_s


def error_in(evidence, fate="ended_thread", before_s=0, **fields):
    return Error("PermissionError", "refused", fate, UPLOAD, time=last_progress(evidence) - before_s, **fields)


def changed(evidence, rank, **fields):
    """Return the evidence with other fields in one rank, all of whose threads wait on `CONDITION`."""
    processes = []
    for process in evidence.processes:
        if process.rank == rank and process.state == "alive":
            threads = tuple(replace(thread, condition=CONDITION) for thread in process.threads)
            process = replace(process, threads=threads, **fields)
        processes.append(process)
    return replace(evidence, processes=tuple(processes))


def with_dead_child(evidence, rank):
    parent = next(process for process in evidence.processes if process.rank == rank)
    errors = (error_in(evidence, "fatal"),)
    child = Process(host=parent.host, pid=1, parent=parent.pid, state="exited", exit=Exit(1), errors=errors)
    return replace(evidence, processes=(*evidence.processes, child))


def assert_only_shown(before, after, words="PermissionError"):
    expected = first_finding(before)
    finding = first_finding(after)
    assert words in " ".join(finding.evidence)
    assert replace(finding, evidence=()) == replace(expected, evidence=())


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("extra_sum", 2),
        ("extra_sum", 0),
        ("crossed_locks", 1),
        ("mute_server", 1),
        ("endless_sleep", 1),
        ("unset_key", 1),
        ("wrong_port", 2),
        ("unset_event", 0),
    ],
)
def test_a_bystander_is_shown_and_changes_nothing_else(name, rank):
    evidence = hang(name)
    assert_only_shown(evidence, changed(evidence, rank, errors=(error_in(evidence),)))
    assert_only_shown(evidence, with_dead_child(evidence, rank))


@pytest.mark.parametrize("fate", typing.get_args(typing.get_type_hints(Error)["fate"]))
def test_an_error_of_any_fate_can_be_reported(fate):
    evidence = hang("dead_producer")
    evidence = changed(evidence, None, errors=(error_in(evidence, fate),))
    assert "PermissionError" in render_markdown(evidence, diagnose(evidence))


def test_a_child_cannot_set_an_event_of_its_parents_threads():
    evidence = hang("unset_event")
    assert_only_shown(evidence, with_dead_child(evidence, 2))


@pytest.mark.parametrize(
    ("reach", "before_s", "leads"),
    [
        (None, 0, True),
        (Reach((CONDITION,)), 0, True),
        (Reach((CONDITION,)), LONG_AGO_S, True),
        (Reach((1,), has_a_queue=True), 0, True),
        (Reach((1,)), 0, False),
        (None, LONG_AGO_S, False),
    ],
)
def test_a_dead_thread_leads_if_it_could_have_set_the_event(reach, before_s, leads):
    evidence = hang("unset_event")
    finding = first_finding(changed(evidence, 2, errors=(error_in(evidence, before_s=before_s, reach=reach),)))
    assert finding.cause == ("swallowed_exception" if leads else "lock_deadlock")
    assert "PermissionError" in text_of(finding)


@pytest.mark.parametrize(
    ("fields", "often_before_s", "is_shown"),
    [
        ({"fate": "caught"}, None, True),
        ({"fate": "caught", "before_s": 5}, None, False),
        ({"fate": "parked", "before_s": 5}, None, True),
        ({"fate": "parked", "before_s": LONG_AGO_S}, None, False),
        ({"fate": "caught", "count": 500}, 0, True),
        ({"fate": "caught", "count": 500}, LONG_AGO_S, False),
        ({"fate": "parked", "count": 9, "survived": 8}, 0, False),
    ],
)
def test_an_error_that_the_job_got_over_is_left_out(fields, often_before_s, is_shown):
    evidence = hang("crossed_locks")
    often_since = None if often_before_s is None else last_progress(evidence) - often_before_s
    error = error_in(evidence, often_since=often_since, step=10**6, **fields)
    assert ("PermissionError" in text_of(first_finding(changed(evidence, 0, errors=(error,))))) == is_shown


@pytest.mark.parametrize(("status", "before_s", "is_shown"), [(128, 0, True), (128, 5, False), (-15, 0, False)])
def test_a_tool_that_failed_is_shown(status, before_s, is_shown):
    evidence = hang("stale_lock_file")
    child = FailedChild(1, Exit(status, last_progress(evidence) - before_s), "git")
    finding = first_finding(changed(evidence, 1, failed_children=(child,)))
    assert finding.cause == "blocked_io"
    assert ("(git) of rank 1 exited with status 128" in text_of(finding)) == is_shown


def test_a_pools_task_may_be_the_rank_that_never_started():
    evidence = hang("missing_rank")
    errors = (error_in(evidence, "parked", from_a_worker=True),)
    finding = first_finding(changed(evidence, 0, errors=errors, environment={}))
    assert (finding.cause, finding.culprit_ranks) == ("swallowed_exception", (2,))
    launched = changed(evidence, 0, environment={"RANK": "0"})
    assert_only_shown(launched, changed(launched, 0, errors=errors))


@pytest.mark.parametrize(("more", "is_shown"), [({}, True), ({"SLURM_PROCID": "0"}, False)])
def test_a_launchers_variables_are_shown_where_there_is_no_launcher(more, is_shown):
    evidence = hang("missing_rank")
    for rank in (0, 1):
        evidence = changed(evidence, rank, environment={"LOCAL_RANK": "0", **more})
    assert ("LOCAL_RANK=0" in text_of(first_finding(evidence))) == is_shown


def test_a_finalizer_is_known_by_its_name_or_its_caller():
    callback = Frame("/env/site-packages/client/api.py", 3, "close")
    finalize = Frame("/usr/lib/python3.11/weakref.py", 590, "__call__")
    destructor = Frame("/job/train.py", 9, "Snapshots.__del__")
    assert finalizer_in((callback, finalize, *UPLOAD)) == callback
    assert finalizer_in((callback, destructor, *UPLOAD)) == destructor
    assert finalizer_in((callback, *UPLOAD)) is None


def test_only_a_forward_pass_is_a_recomputation():
    def in_torch(file, function):
        return Frame(f"/env/site-packages/torch/{file}", 1, function)

    reentrant = in_torch("utils/checkpoint.py", "backward")
    assert in_recomputation((*UPLOAD, reentrant))
    assert in_recomputation((*UPLOAD, in_torch("utils/checkpoint.py", "recompute_fn")))
    assert not in_recomputation((*UPLOAD, in_torch("autograd/__init__.py", "backward"), reentrant))
    assert not in_recomputation((*UPLOAD, in_torch("utils/checkpoint.py", "forward")))
