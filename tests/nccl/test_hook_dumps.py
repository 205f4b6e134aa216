"""Dumps that a `FlightRecorderHook` made: nccl2's from torch 2.15, and gloo's from 2.16. And what has started."""

import pytest
from nccl.recorder import Recorder, write_dumps

from whyhang.diagnosing import diagnose
from whyhang.readers.dumps import read_dumps
from whyhang.readers.flight_recorder import read_history

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


class Hook:
    """One rank's default group, in the form that real runs of torch 2.16.0 gave."""

    def __init__(self, backend="nccl2"):
        self.backend = backend
        self.entries = []
        self.counts = {"collective_seq_id": 0, "p2p_seq_id": 0}

    def record(self, title, inputs=((8,),), outputs=((8,),), *, finished=False, inside=()):
        is_p2p = title.startswith(("send", "recv"))
        self.counts["p2p_seq_id" if is_p2p else "collective_seq_id"] += 1
        frames = [{"filename": C10D, "line": 1, "name": name} for name in inside]
        entry = {
            "pg_id": 0,
            "process_group": ("0", "default_pg"),
            **self.counts,
            "op_id": len(self.entries),
            "is_p2p": is_p2p,
            "profiling_name": f"{self.backend}:{title}",
            "input_sizes": [list(size) for size in inputs],
            "input_dtypes": ["Float"] * len(inputs),
            "output_sizes": [list(size) for size in outputs],
            "output_dtypes": ["Float"] * len(outputs),
            "state": "completed" if finished else "scheduled",
            "time_discovered_started_ns": 2 if finished else None,
            "retired": finished,
            "time_created_ns": 1,
            "frames": [*frames, {"filename": "/job/train.py", "line": 12, "name": "main"}],
        }
        self.entries.append(entry)
        return entry

    def dump(self, only_active=False):
        finished = [entry["op_id"] for entry in self.entries if entry["retired"]]
        status = {
            "last_enqueued_collective": len(self.entries) - 1,
            "last_started_collective": -1,
            "last_completed_collective": max(finished, default=-1),
        }
        return {
            "version": "2.10",
            "comm_lib_version": "",
            "pg_config": {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2]"}},
            "pg_status": {"0": status},
            "entries": [entry for entry in self.entries if not (only_active and entry["retired"])],
        }


def test_an_uneven_all_gather_blames_the_rank_that_is_absent(tmp_path):
    dumps = {}
    for rank in range(3):
        hook = Hook()
        hook.record("all_reduce", finished=True)
        if rank != 2:
            hook.record("all_gather", [(2 + rank,)], [(2,), (3,), (4,)])
        dumps[rank] = hook.dump()
    evidence = read_dumps([write_dumps(dumps, tmp_path)])
    finding = diagnose(evidence).findings[0]
    assert (finding.cause, list(finding.culprit_ranks)) == ("rank_stuck", [2])
    assert all(process.uses_gpu for process in evidence.processes)


def test_all_gathers_with_one_input_and_other_outputs_stay_apart():
    hook = Hook()
    hook.record("all_gather", [(2,)], [(2,), (2,), (2,)])
    hook.record("all_gather", [(2,)], [(2,), (3,), (4,)])
    assert [pending.call.shape for pending in read_history(hook.dump(), 0).pending] == [(2,), (9,)]


@pytest.mark.parametrize("backend", ["nccl2", "gloo"])
def test_the_status_is_not_taken_for_the_number_of_a_collective(backend):
    hook = Hook(backend)
    hook.record("all_reduce", finished=True)
    for _ in range(4):
        hook.record("send 0->1", outputs=(), finished=True)
    whole = read_history(hook.dump(), 0).group("0")
    only_active = read_history(hook.dump(only_active=True), 0).group("0")
    assert (whole.issued, whole.completed) == (1, 1)
    assert (only_active.issued, only_active.completed) == (None, None)


def test_each_unfinished_transfer_is_pending_with_its_peer_and_size():
    hook = Hook()
    hook.record("send 0->1", [(5,)], ())
    hook.record("recv 0<-2", (), [(6,)])
    hook.record("recv 0<-?", (), [(7,)])
    pending = read_history(hook.dump(), 0).pending
    assert [(p.call.op, p.peer, p.call.shape) for p in pending] == [
        ("send", 1, (5,)),
        ("recv", 2, (6,)),
        ("recv", None, (7,)),
    ]


def test_two_sends_in_dumps_without_stacks_are_not_blamed_on_the_link(tmp_path):
    dumps = {}
    for rank in range(2):
        hook = Hook()
        del hook.record(f"send {rank}->{1 - rank}", outputs=())["frames"]
        del hook.record(f"recv {rank}<-{1 - rank}", inputs=())["frames"]
        dumps[rank] = hook.dump()
        dumps[rank]["pg_config"]["0"]["ranks"] = "[0, 1]"
    finding = diagnose(read_dumps([write_dumps(dumps, tmp_path)])).findings[0]
    assert (finding.cause, list(finding.culprit_ranks)) == ("unknown", [])
    assert "each issued a send before" in finding.summary


def test_on_gloo_only_a_transfer_that_blocks_is_pending():
    hook = Hook("gloo")
    hook.record("send 0->1", outputs=(), inside=["isend"])
    hook.record("recv 0<-2", inputs=(), inside=["irecv", "recv"])
    assert [pending.call.op for pending in read_history(hook.dump(), 0).pending] == ["recv"]


@pytest.mark.parametrize(("version", "known"), [("2.15.0+cu130", False), (None, False), ("2.16.0+cu130", True)])
def test_a_finished_batch_is_believed_only_from_torch_2_16(version, known):
    hook = Hook()
    hook.record("send 0->1", outputs=(), finished=True, inside=["isend", "batch_isend_irecv"])
    assert read_history(hook.dump(), 0, torch_version=version).completion_known == known
    hook.record("all_reduce", finished=True)
    assert read_history(hook.dump(), 0, torch_version=version).completion_known


def test_a_collective_stays_pending_across_a_number_that_another_backend_took():
    hook = Hook()
    hook.record("all_reduce")
    hook.counts["collective_seq_id"] += 1
    hook.record("barrier", (), ())
    assert [(p.call.op, p.seq) for p in read_history(hook.dump(), 0).pending] == [("all_reduce", 1), ("barrier", 3)]


def test_a_rank_that_skips_a_call_has_not_finished_it_though_gloo_took_its_number(tmp_path):
    dumps = {}
    for rank in range(3):
        hook = Hook()
        hook.record("broadcast", finished=True)
        if rank != 1:
            hook.record("all_reduce")
        hook.counts["collective_seq_id"] += 1
        hook.record("broadcast")
        dumps[rank] = hook.dump()
    assert read_history(dumps[1], 1).group("0").completed == 1
    finding = diagnose(read_dumps([write_dumps(dumps, tmp_path)])).findings[0]
    assert list(finding.culprit_ranks) == [1]


def test_a_split_is_never_pending():
    hook = Hook()
    hook.record("split", (), ())
    assert read_history(hook.dump(), 0).pending == ()


@pytest.mark.parametrize(
    ("reached", "started"),
    [({}, [None, None]), ({1: False, 2: False}, [False, False]), ({1: True, 2: True}, [True, None])],
)
def test_only_the_probe_knows_what_has_started_on_nccl2(reached, started):
    hook = Hook()
    hook.record("all_reduce", finished=True)
    hook.record("all_reduce")
    hook.record("all_reduce")
    assert [pending.started for pending in read_history(hook.dump(), 0, reached={"0": reached}).pending] == started


@pytest.mark.parametrize(
    ("earlier", "state", "started"),
    [
        ({"time_discovered_started_ns": None}, "scheduled", None),
        ({"time_discovered_started_ns": 0}, "scheduled", None),
        ({"time_discovered_started_ns": 5}, "scheduled", False),
        ({"duration_ms": 0.2}, "scheduled", False),
        ({}, "started", True),
    ],
)
def test_the_old_backend_says_what_has_started_once_timing_is_seen_to_be_on(earlier, state, started):
    recorder = Recorder({"0": range(3)})
    recorder.record("0", "all_reduce", finished=True).update(earlier)
    recorder.record("0", "all_reduce").update(state=state)
    assert read_history(recorder.dump(), 0).pending[0].started is started


def test_the_members_of_an_old_backends_batch_are_not_called_unstarted():
    recorder = Recorder({"0": range(3)})
    recorder.record("0", "all_reduce", finished=True).update(duration_ms=0.2)
    recorder.record("0", "send 0->1", batched=True)
    recorder.record("0", "coalesced").update(state="started")
    assert [pending.started for pending in read_history(recorder.dump(), 0).pending] == [None]
