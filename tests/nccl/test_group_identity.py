"""A group is one world, one generation, its members and one backend. Records that only share a name stay apart."""

import pickle

import pytest
from msgspec.structs import replace
from nccl.observing import ASLEEP, job_of, waiting_in
from nccl.recorder import Recorder, write_dumps

from whyhang.collect.histories import live_history
from whyhang.collect.probe_files import Facts, OwnGroup, OwnHistory, ProbeFolder, Snapshot
from whyhang.diagnosing import diagnose
from whyhang.model.code import Frame
from whyhang.model.history import Call, GroupLog, History, Pending, pack_calls
from whyhang.model.process import Activity, Exit, Process, Rendezvous, Syscall, Thread
from whyhang.readers.dumps import read_dumps
from whyhang.readers.flight_recorder import read_history

WORKS = Thread((Frame("/job/train.py", 40, "main"),), main=True, activity=Activity(2.0, 1.0, computed_ago_s=0.0))
SLEEPS = replace(WORKS, activity=ASLEEP, syscall=Syscall("sleep", True))


def recorded(groups, *calls):
    """Each call is a group, an operation, a size, and whether it finished."""
    recorder = Recorder(groups)
    for group, op, size, finished in calls:
        recorder.record(group, op, (size,), finished=finished)
    return recorder


def gist(evidence):
    diagnosis = diagnose(evidence)
    return diagnosis.verdict, [(finding.cause, finding.culprit_ranks) for finding in diagnosis.findings]


def two_generations(calls_in_the_second):
    first = recorded({"0": range(3), "1": range(3)}, *[("0", "all_reduce", 8, True)] * 5, ("1", "broadcast", 1, True))
    first.begin_again({"0": range(3)})
    for _ in range(calls_in_the_second):
        first.record("0", "all_reduce_barrier")
    return first


def test_only_the_latest_generation_of_each_name_is_read():
    history = read_history(two_generations(1).dump(), 0)
    assert [(log.name, log.issued, log.completed) for log in history.groups] == [("0", 1, 0)]
    assert [call.op for call in history.calls] == ["barrier"]


def test_a_rank_that_has_made_no_call_since_it_joined_again_shows_no_count():
    recorder = two_generations(0)
    history = read_history(recorder.dump(), 0, since=recorder.entries[-1]["time_created_ns"] / 1e9 + 1)
    assert [log.issued for log in history.groups] == [None]


def test_dumps_of_different_generations_are_not_compared(tmp_path):
    dumps = {rank: two_generations(rank != 1).dump() for rank in range(3)}
    assert gist(read_dumps([write_dumps(dumps, tmp_path)])) == ("hung", [("rank_stuck", (1,))])


def by_probe(op, generation=1, finished=0):
    call = Call(op, (8,), "float32")
    log = GroupLog("0", None, "0-2", "nccl", 1, finished, pack_calls([0]), by_probe=True)
    return History("probe", (call,), (log,), () if finished else (Pending("0", call, 1),), generation=generation)


def test_a_rank_that_is_still_in_its_first_generation_is_slow_and_no_mismatch():
    again = Rendezvous(joined=True, came_at=200.0, joined_at=201.0)
    ranks = [replace(waiting_in("barrier", by_probe("barrier", 2)), rendezvous=again)] * 2
    behind = Process(threads=(WORKS,), history=by_probe("broadcast", 1, 1), rendezvous=replace(again, joined_at=5.0))
    assert gist(job_of(*ranks, behind)) == ("slow", [("busy_loop", (2,))])


def test_a_rank_that_replaces_another_is_of_the_same_generation():
    again = Rendezvous(joined=True, came_at=200.0, joined_at=201.0)
    ranks = [
        waiting_in(op, by_probe(op, generation))
        for op, generation in (("barrier", 2), ("barrier", 2), ("broadcast", 1))
    ]
    assert gist(job_of(*(replace(rank, rendezvous=again) for rank in ranks))) == (
        "hung",
        [("collective_mismatch", (2,))],
    )


def test_the_probes_numbers_are_not_compared_with_torchs():
    theirs = read_history(recorded({"0": range(3)}, ("0", "all_gather", 1, False)).dump(), 0)
    ranks = waiting_in("all_gather", theirs), waiting_in("all_gather", by_probe("broadcast")), Process(threads=(WORKS,))
    assert gist(job_of(*ranks)) == ("slow", [("busy_loop", (2,))])


@pytest.mark.parametrize(("late_size", "answer"), [(None, ("slow", "busy_loop")), (9, ("hung", "collective_mismatch"))])
def test_split_groups_of_one_name_are_told_apart_by_their_members(late_size, answer):
    def rank(members, size, finished=False):
        calls = [("1", "all_reduce", size, finished)] if size else []
        recorder = recorded({"0": range(5), "1": members}, ("0", "broadcast", 1, True), *calls)
        history = read_history(recorder.dump(), members[0])
        return (
            waiting_in("all_reduce", history) if size and not finished else Process(threads=(WORKS,), history=history)
        )

    first = (0, 1)
    second = (2, 3, 4)
    evidence = job_of(rank(first, 8), rank(first, 8), rank(second, 16), rank(second, 16), rank(second, late_size))
    diagnosis = diagnose(evidence)
    best = next(finding for finding in diagnosis.findings if finding.culprit_ranks)
    assert (diagnosis.verdict, best.cause, best.culprit_ranks, best.waiting_ranks) == (*answer, (4,), (2, 3))
    assert "group 1 (ranks 2-4)" in " ".join(best.evidence)


def on_two_backends(folder, gloo, nccl):
    """As the probe leaves them for a group made with `cpu:gloo,cuda:nccl`."""
    for kind, calls in (("gloo", gloo), ("nccl", nccl)):
        dump = recorded({"0": range(2)}, *(("0", *call) for call in calls)).dump()
        for entry in dump["entries"]:
            entry["profiling_name"] = entry["profiling_name"].replace("nccl", kind)
        (folder / f"1.{kind}").write_bytes(pickle.dumps(dump))
    facts = Facts(0, 2, None, True, None, [], {"0": [0, 1]}, [], {}, {}, {}, {})
    groups = [OwnGroup("0/gloo", "0", "gloo", None, []), OwnGroup("0", "0", "nccl", None, [])]
    snapshot = Snapshot(1.0, 1.0, 1, 2, [], OwnHistory(True, groups, [], []), ["gloo", "nccl"], False, None)
    return live_history(ProbeFolder(folder), 1, facts, snapshot)


@pytest.mark.parametrize("on_nccl", [2, 5], ids=["equal counts", "unequal counts"])
def test_each_backend_of_a_group_counts_for_itself(tmp_path, on_nccl):
    done = ("broadcast", 1, True)
    trained = [("all_reduce", 8, True)] * on_nccl
    waiter = waiting_in("all_gather", on_two_backends(tmp_path, [done, ("all_gather", 1, False)], trained))
    waiter = replace(waiter, threads=(replace(waiter.threads[0], activity=ASLEEP, syscall=Syscall("futex")),))
    late = Process(threads=(WORKS,), history=on_two_backends(tmp_path, [done], trained))
    evidence = job_of(waiter, late)
    assert gist(evidence) == ("slow", [("busy_loop", (1,))])
    assert "collective 2 of the default group on gloo" in " ".join(diagnose(evidence).findings[0].evidence)


def beside(evidence, *processes):
    own = Rendezvous(None, joined=True)
    others = (replace(p, rank=0, world_size=1, host="a", pid=90, rendezvous=own) for p in processes)
    return replace(evidence, processes=(*others, *evidence.processes))


def training(late):
    def history(*calls):
        return read_history(recorded({"0": range(2)}, ("0", "all_reduce", 8, True), *calls).dump(), 0)

    waiter = waiting_in("all_reduce", history(("0", "all_reduce", 8, False)))
    return job_of(replace(late, history=history()), waiter)


SCORED = read_history(recorded({"0": [0]}, *[("0", "broadcast", 3, True)] * 4).dump(), 0)


@pytest.mark.parametrize(
    ("late", "scorer", "answer"),
    [
        (WORKS, SLEEPS, ("slow", [("busy_loop", (0,))])),
        (SLEEPS, SLEEPS, ("hung", [("rank_stuck", (0,))])),
        (SLEEPS, WORKS, ("slow", [("busy_loop", (0,))])),
    ],
)
def test_a_second_world_has_its_own_rank_0(late, scorer, answer):
    evidence = beside(training(Process(threads=(late,))), Process(state="alive", threads=(scorer,), history=SCORED))
    assert gist(evidence) == answer
    size = 1 if scorer is WORKS else 2
    assert diagnose(evidence).notes[0].endswith(f"of size {size}.")


def test_a_world_that_has_finished_does_not_stand_in_for_a_rank_on_another_node():
    evidence = training(Process(threads=(WORKS,)))
    here = replace(evidence, processes=evidence.processes[1:])
    assert gist(beside(here, Process(state="exited", exit=Exit(0), finished=True))) == ("unknown", [("unknown", ())])
