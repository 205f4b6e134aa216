"""Queues that mislead: each case has a reading that would blame the wrong rank, or call a moving job hung."""

import pytest
from msgspec.structs import replace
from nccl.observing import as_run
from nccl.recorder import Recorder, one_rank_absent, write_dumps
from nccl.simulator import Fault, Job, Layout

from whyhang.diagnosing import diagnose
from whyhang.model.code import Frame
from whyhang.model.history import Call, GroupLog, History, pack_calls
from whyhang.model.storage import decode, encode
from whyhang.readers.dumps import read_dumps

TORCH = "/env/site-packages/torch"


def explained(recorders, folder, **options):
    dumps = {rank: recorder.dump(**options) for rank, recorder in enumerate(recorders)}
    return diagnose(read_dumps([write_dumps(dumps, folder)]))


def after(counts, group="0"):
    """One recorder for each pair of all_reduces finished and issued."""
    recorders = [Recorder({group: range(len(counts))}) for _ in counts]
    for recorder, (finished, issued) in zip(recorders, counts, strict=True):
        for number in range(issued):
            recorder.record(group, "all_reduce", finished=number < finished)
    return recorders


def gist(diagnosis):
    first = diagnosis.findings[0]
    return diagnosis.verdict, first.cause, first.culprit_ranks


def test_a_receive_posted_early_does_not_hide_the_root_cause(tmp_path):
    groups = {"0": range(3), "1": (0, 1), "2": (0, 2)}
    zero, one, two = (Recorder({n: ranks for n, ranks in groups.items() if rank in ranks}) for rank in range(3))
    for recorder in (zero, one, two):
        recorder.record("0", "broadcast", finished=True)
    zero.record("0", "recv 0<-1")
    zero.record("2", "all_gather")
    zero.record("1", "all_reduce")
    one.record("1", "all_reduce")
    assert gist(explained([zero, one, two], tmp_path)) == ("hung", "rank_stuck", (2,))


def test_ranks_that_all_send_first_are_all_in_the_cycle(tmp_path):
    recorders = after([(1, 1)] * 3)
    for rank, recorder in enumerate(recorders):
        recorder.record("0", f"send {rank}->{(rank + 1) % 3}", frames=[("/job/a.py", 5, "main")])
        recorder.record("0", f"recv {rank}<-{(rank - 1) % 3}", frames=[("/job/a.py", 6, "main")])
    assert gist(explained(recorders, tmp_path)) == ("hung", "group_cycle", (0, 1, 2))


def test_two_groups_entered_in_opposite_orders_name_the_rank_that_differs(tmp_path):
    recorders = [Recorder({"0": range(4), "1": range(4)}) for _ in range(4)]
    for rank, recorder in enumerate(recorders):
        for group in "10" if rank == 2 else "01":
            recorder.record(group, "all_reduce", frames=[("/job/a.py", 5 + int(group), "main")])
    assert gist(explained(recorders, tmp_path)) == ("hung", "group_cycle", (2,))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([(10, 11), (14, 15), (21, 22), (30, 31)], ("unknown", "unknown", ())),
        ([(10, 12), (10, 12), (7, 7), (10, 12)], ("hung", "gpu_fault", (2,))),
        ([(9, 10), (9, 10), (10, 11), (9, 10)], ("hung", "transport", ())),
    ],
    ids=["dumped one by one while it ran", "one rank's records end early", "finished on one rank only"],
)
def test_ranks_at_different_numbers(counts, expected, tmp_path):
    assert gist(explained(after(counts), tmp_path)) == expected


def test_a_size_that_let_one_rank_finish_is_a_mismatch_and_no_failed_gpu(tmp_path):
    recorders = after([(3, 3)] * 3)
    for rank, recorder in enumerate(recorders):
        recorder.record("0", "all_reduce", (4 if rank == 1 else 8,), finished=rank == 1)
    assert gist(explained(recorders, tmp_path)) == ("hung", "collective_mismatch", (1,))


def test_a_count_of_transfers_in_the_status_is_not_taken_for_collectives(tmp_path):
    recorders = after([(3, 4), (3, 3)])
    for _ in range(50):
        recorders[1].record("0", "send 1->0", finished=True)
    assert gist(explained(recorders, tmp_path, only_active=True)) == ("hung", "rank_stuck", (1,))


@pytest.mark.parametrize("keep", [None, 0, 100])
def test_a_rank_whose_dump_is_missing_empty_or_cut_short_is_only_possibly_stuck(keep, tmp_path):
    dump = write_dumps(one_rank_absent(), tmp_path) / "trace_2"
    if keep is None:
        dump.unlink()
    else:
        dump.write_bytes(dump.read_bytes()[:keep])
    (finding,) = diagnose(read_dumps([tmp_path])).findings
    assert (finding.cause, finding.confidence, finding.culprit_ranks) == ("rank_stuck", "possible", (2,))
    assert "left no record" in finding.summary


def test_a_gpu_that_still_computes_before_a_queued_collective_is_slow():
    evidence = as_run(Job(Layout(data=2), [Fault("transport", 0, 0)]))
    assert diagnose(evidence).verdict == "hung"
    first, other = evidence.machines
    busy = replace(first, gpus=(replace(first.gpus[0], power_w=280.0, memory_busy_percent=60),))
    assert diagnose(replace(evidence, machines=(busy, other))).verdict == "slow"


@pytest.mark.parametrize(
    ("file", "is_proof"), [("/job/train.py", True), (f"{TORCH}/distributed/algorithms/join.py", False)]
)
def test_without_a_recorder_only_join_may_answer_a_backward_pass(file, is_proof):
    evidence = as_run(Job(Layout(data=2), [Fault("transport", 0, 0)]), recorder=False)
    backward = Call("all_reduce", stack=(Frame(f"{TORCH}/autograd/__init__.py", 1, "backward"),))
    answer = Call("all_reduce", (8,), "float32", (Frame(file, 2, "__exit__"),))
    log = GroupLog("0", ranks="0,1", backend="nccl", issued=1, recent=pack_calls([0]))
    processes = tuple(
        replace(process, history=History("probe", (call,), (log,), completion_known=False))
        for process, call in zip(evidence.processes, (backward, answer), strict=True)
    )
    assert (diagnose(replace(evidence, processes=processes)).findings[0].confidence == "proven") is is_proof


def test_saved_evidence_comes_back_whole_and_holds_each_stack_once():
    evidence = as_run(Job(Layout(tensor=2, data=2, pipeline=2), [Fault("stuck", 3, 2)]))
    data = encode(evidence)
    assert decode(data, "saved") == evidence
    assert data.count(b',28,"train_step"') == 1
