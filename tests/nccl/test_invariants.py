"""What must hold however far the hosts run ahead, on simulated jobs with tensor, expert, pipeline and data groups."""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from nccl.observing import as_dumps, as_run
from nccl.simulator import STUCK_LINE, SYNC_LINE, Fault, Job, Layout

from whyhang.diagnosing import diagnose
from whyhang.model.diagnosis import CONFIDENCES

WITH_COMPLETION = {
    "dumps": as_dumps,
    "only-active dumps": lambda job, unseen=(): as_dumps(job, unseen, only_active=True),
    "run": as_run,
}
SOURCES = {**WITH_COMPLETION, "run without a recorder": lambda job, unseen=(): as_run(job, unseen, recorder=False)}
KINDS = ("stuck", "skip", "resize", "device", "transport")
WHOLE = 2000
WRAPPED = 12

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
any_source = st.sampled_from(list(SOURCES.values()))
source_with_completion = st.sampled_from(list(WITH_COMPLETION.values()))
layouts = st.builds(Layout, st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(1, 3), st.booleans()).filter(
    lambda layout: layout.size > 1
)


@st.composite
def hung_jobs(draw, kinds=KINDS, rings=(WHOLE, WRAPPED), most_faults=1):
    layout = draw(layouts)
    kind = draw(st.sampled_from(kinds))
    ranks = draw(st.sets(st.integers(0, layout.size - 1), min_size=1, max_size=min(most_faults, layout.size - 1)))
    faults = [Fault(kind, rank, draw(st.integers(0, 9))) for rank in sorted(ranks)]
    try:
        return Job(layout, faults, ring=draw(st.sampled_from(rings)))
    except ValueError:  # An all_to_all may have any size.
        return assume(False)


def some_ranks(job):
    return st.sets(st.integers(0, job.layout.size - 1), min_size=1, max_size=job.layout.size - 1)


def accused(diagnosis, weakest="likely"):
    sure = [f for f in diagnosis.findings if CONFIDENCES.index(f.confidence) <= CONFIDENCES.index(weakest)]
    return {rank for finding in sure for rank in finding.culprit_ranks}


@seeded
@given(hung_jobs(["stuck"], most_faults=3), source_with_completion)
def test_stuck_hosts_are_blamed_and_their_victims_are_not(job, observe):
    diagnosis = diagnose(observe(job))
    first = diagnosis.findings[0]
    assert (diagnosis.verdict, first.cause, first.confidence) == ("hung", "rank_stuck", "likely")
    assert accused(diagnosis) == {rank.number for rank in job.ranks if rank.line == STUCK_LINE and not rank.stream}


@seeded
@given(hung_jobs(["device"]), source_with_completion)
def test_a_rank_whose_records_stop_before_its_peers_has_a_failed_device(job, observe):
    diagnosis = diagnose(observe(job))
    assert (diagnosis.findings[0].cause, accused(diagnosis, "possible")) == ("gpu_fault", set(job.faults))


@seeded
@given(hung_jobs(["transport"]), any_source)
def test_an_operation_issued_everywhere_and_finished_nowhere_has_no_culprit(job, observe):
    diagnosis = diagnose(observe(job))
    assert (diagnosis.verdict, diagnosis.findings[0].cause) == ("hung", "transport")
    assert not accused(diagnosis, "possible")


@seeded
@given(hung_jobs(["skip", "resize"], [WHOLE]), st.sampled_from([as_dumps, as_run]))
def test_the_rank_that_left_its_pattern_is_named_with_the_line(job, observe):
    (fault,) = job.faults.values()
    diagnosis = diagnose(observe(job))
    assert diagnosis.findings[0].cause in ("collective_mismatch", "group_cycle")
    assert accused(diagnosis, "possible") == {fault.rank}
    assert diagnosis.findings[0].went_wrong_at.line == job.op_of(fault).line


@seeded
@given(hung_jobs(), any_source, st.data())
def test_no_innocent_is_accused_unless_it_shares_a_cycle_with_the_culprit(job, observe, data):
    diagnosis = diagnose(observe(job, data.draw(st.just(()) | some_ranks(job))))
    for finding in diagnosis.findings:
        if finding.confidence != "possible" and finding.culprit_ranks:
            named = set(finding.culprit_ranks)
            guilty = set(job.faults)
            assert named >= guilty if finding.cause == "group_cycle" else named == guilty


@seeded
@given(hung_jobs(most_faults=2))
def test_a_rank_that_waits_on_its_device_is_never_blamed_for_its_python_line(job):
    for finding in diagnose(as_run(job)).findings:
        assert finding.went_wrong_at is None or finding.went_wrong_at.line != SYNC_LINE
        if finding.cause in ("rank_stuck", "busy_loop"):
            assert not any(job.ranks[rank].stream for rank in finding.culprit_ranks)


@seeded
@given(hung_jobs(), any_source, st.data())
def test_a_rank_that_was_not_observed_is_never_said_to_have_skipped_a_call(job, observe, data):
    unseen = data.draw(some_ranks(job))
    for finding in diagnose(observe(job, unseen)).findings:
        if unseen & set(finding.culprit_ranks):
            assert (finding.cause, finding.confidence) == ("rank_stuck", "possible")
            assert "left no record" in finding.summary


@seeded
@given(hung_jobs(), any_source, st.data())
def test_removing_ranks_never_raises_confidence(job, observe, data):
    fewer = data.draw(some_ranks(job))
    some = data.draw(st.sets(st.sampled_from(sorted(fewer))))
    levels = [CONFIDENCES.index(diagnose(observe(job, unseen)).findings[0].confidence) for unseen in ((), some, fewer)]
    assert levels == sorted(levels)


@seeded
@given(hung_jobs(), any_source, st.data())
def test_renumbering_the_ranks_only_renumbers_the_result(job, observe, data):
    numbers = data.draw(st.permutations(range(job.layout.size)))
    faults = [replace(fault, rank=numbers[fault.rank]) for fault in job.faults.values()]
    twin = Job(replace(job.layout, numbering=tuple(numbers)), faults, ring=job.ranks[0].recorder.size)
    one = diagnose(observe(job))
    other = diagnose(observe(twin))
    assert one.verdict == other.verdict
    assert (one.findings[0].cause, one.findings[0].confidence) == (
        other.findings[0].cause,
        other.findings[0].confidence,
    )
    assert {numbers[rank] for rank in accused(one, "possible")} == accused(other, "possible")


@seeded
@given(hung_jobs())
def test_without_a_recorder_no_host_line_is_more_than_possible(job):
    for finding in diagnose(as_run(job, recorder=False)).findings:
        assert finding.cause == "collective_mismatch" or finding.confidence == "possible"


@seeded
@given(hung_jobs(["resize"], [WHOLE]))
def test_without_a_recorder_what_was_issued_is_still_compared(job):
    assume(all(job.op_of(fault).peer is None for fault in job.faults.values()))
    first = diagnose(as_run(job, recorder=False)).findings[0]
    assert (first.cause, first.confidence, set(first.culprit_ranks)) == ("collective_mismatch", "proven", {*job.faults})


@seeded
@given(hung_jobs(["stuck"], [1, 2, 3, 5]), source_with_completion)
def test_a_ring_too_short_for_the_queue_proves_nothing(job, observe):
    diagnosis = diagnose(observe(job))
    assert not accused(diagnosis, "proven")
    assert accused(diagnosis) <= set(job.faults)


@pytest.mark.parametrize("lost", [(4, 5), (0, 1)])
def test_a_node_that_fell_silent_is_named_and_its_last_records_are_not_believed(lost):
    job = Job(Layout(tensor=2, data=2, pipeline=2), [Fault("stuck", rank, 1) for rank in lost])
    first = diagnose(as_run(job, gpus_per_node=2, silent=[f"node{lost[0] // 2}"])).findings[0]
    assert (first.cause, first.culprit_ranks) == ("rank_died", lost)
    assert set(first.waiting_ranks) == set(range(8)) - set(lost)
