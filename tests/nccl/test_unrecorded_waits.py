"""Waits that leave no record, and faults that are not the job's. A rank that only waits is never blamed."""

import pytest
from msgspec.structs import replace
from nccl.observing import ASLEEP, SPINNING, in_call, job_of, waiting_in
from nccl.recorder import Recorder, write_dumps

from whyhang.diagnosing import diagnose
from whyhang.model.code import Frame, Snippet
from whyhang.model.evidence import Event, Gpu, Machine
from whyhang.model.history import GroupLog, History
from whyhang.model.process import Process, Syscall, Thread
from whyhang.readers.dumps import read_dumps
from whyhang.readers.flight_recorder import read_history

STUCK = Thread((Frame("/job/train.py", 40, "main"),), main=True, activity=ASLEEP, syscall=Syscall("sleep", True))
SYNCS = Thread((Frame("/job/train.py", 30, "main"),), main=True, activity=SPINNING)
SPINS = Gpu(0, None, None, "0000:1b:00.0", 100, 130.0, 700.0, memory_total_mb=81559, memory_busy_percent=0)
EMPTY = History("flight_recorder", groups=(GroupLog("0", ranks="0-2", issued=0, completed=0),))


def history(*unfinished):
    recorder = Recorder({"0": range(3)})
    recorder.record("0", "broadcast", finished=True)
    for title in unfinished:
        recorder.record("0", title, batched=title.endswith("_oop"))
    return read_history(recorder.dump(), 0)


def on_gpus(*ranks):
    """Each has a GPU that spins, unless its host sleeps."""
    evidence = job_of(*(replace(rank, uses_gpu=True, devices=(index,)) for index, rank in enumerate(ranks)))
    gpus = tuple(
        replace(
            SPINS, index=index, bus_id=f"0000:{index}b:00.0", utilisation_percent=0 if STUCK in rank.threads else 100
        )
        for index, rank in enumerate(ranks)
    )
    unused = replace(SPINS, index=7, bus_id="0000:7b:00.0")
    source = (Snippet("/job/train.py", 30, "loss.item()"),)
    return replace(evidence, machines=(Machine("a", gpus=(*gpus, unused)),), snippets=source)


def gist(evidence):
    diagnosis = diagnose(evidence)
    return diagnosis.verdict, [(finding.cause, finding.culprit_ranks) for finding in diagnosis.findings]


@pytest.mark.parametrize("records", [EMPTY, history()], ids=["an empty recorder", "a stale one, or set-up"])
def test_a_rank_that_spins_in_a_call_with_no_entry_waits(records):
    waiter = waiting_in("all_reduce", records)
    assert gist(on_gpus(waiter, Process(threads=(STUCK,), history=records), waiter)) == ("hung", [("rank_stuck", (1,))])
    assert gist(on_gpus(waiter, waiter, waiter)) == ("hung", [("unknown", ())])


def test_a_rank_that_pickles_a_large_object_for_its_collective_works():
    thread = in_call("broadcast_object_list")
    pickles = replace(thread, stack=(replace(thread.stack[0], function="_object_to_tensor"), *thread.stack))
    waiter = waiting_in("broadcast", history("broadcast"))
    evidence = on_gpus(waiter, Process(threads=(pickles,), history=history()), waiter)
    idle = tuple(replace(gpu, utilisation_percent=0) if gpu.index == 1 else gpu for gpu in evidence.machines[0].gpus)
    assert gist(replace(evidence, machines=(Machine("a", gpus=idle),))) == ("slow", [("busy_loop", (1,))])


def test_a_host_in_a_sync_beside_a_spinning_gpu_waits_as_in_the_replay_of_a_graph():
    waiter = Process(threads=(SYNCS,), history=history())
    assert gist(on_gpus(waiter, Process(threads=(STUCK,), history=history()), waiter)) == (
        "hung",
        [("rank_stuck", (1,))],
    )


def test_a_replay_against_a_recorded_call_blames_nobody():
    """With a CUDA graph that holds collectives, the probe says that what has finished is unknown."""
    recorded = waiting_in("barrier", history("all_reduce_barrier"))
    replays = Process(threads=(SYNCS,), history=replace(history(), completion_known=False))
    assert gist(on_gpus(recorded, replays, recorded)) == ("hung", [("collective_mismatch", ())])


@pytest.mark.parametrize("end", ["coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced"])
def test_a_batch_is_as_unfinished_as_its_end(end):
    recorder = Recorder({"0": range(3)})
    for title in ("_broadcast_oop", "_broadcast_oop", end):
        recorder.record("0", title).update(collective_seq_id=1, p2p_seq_id=0, is_p2p=False)
    assert [(p.call.op, p.seq) for p in read_history(recorder.dump(), 0).pending] == [("coalesced", 1)]


def test_empty_dumps_are_a_gap_and_blame_nobody(tmp_path):
    diagnosis = diagnose(read_dumps([write_dumps(dict.fromkeys(range(3), Recorder({}).dump()), tmp_path)]))
    assert (diagnosis.verdict, diagnosis.findings[0].culprit_ranks) == ("unknown", ())
    assert [gap.why for gap in diagnosis.gaps] == ["the Flight Recorder is empty"]


@pytest.mark.parametrize(
    ("bus", "age_s", "is_ours"),
    [("0000:1b:00.0", 60, True), ("0000:7b:00.0", 60, False), ("0000:1b:00.0", 3000, False)],
    ids=["on a GPU of the job", "on another", "before the job"],
)
def test_an_xid_is_a_finding_only_on_the_jobs_gpu_and_in_its_time(bus, age_s, is_ours):
    evidence = on_gpus(*[replace(waiting_in("all_reduce", history("all_reduce")), age_s=900.0)] * 3)
    xid = Event("xid", "NVRM: Xid 48", host="a", values={"bus_id": bus, "code": "48", "age_s": str(age_s)})
    evidence = replace(evidence, events=(xid,))
    assert gist(evidence) == ("hung", [("gpu_fault", (1,))] * is_ours + [("transport", ())])
    assert any("Xid 48" in note for note in diagnose(evidence).notes) is not is_ours


def test_a_lost_gpu_is_the_jobs_if_a_rank_is_left_without_one():
    evidence = on_gpus(*[waiting_in("all_reduce", history("all_reduce"))] * 3)
    gpus = tuple(Gpu(1) if gpu.index == 1 else gpu for gpu in evidence.machines[0].gpus)
    processes = tuple(replace(p, devices=()) if p.rank == 1 else p for p in evidence.processes)
    xid = Event("xid", "NVRM: Xid 79", host="a", values={"bus_id": "0000:1b:00.0", "code": "79", "age_s": "9"})
    evidence = replace(evidence, processes=processes, machines=(Machine("a", gpus=gpus),), events=(xid,))
    assert diagnose(evidence).findings[0].cause == "gpu_fault"
