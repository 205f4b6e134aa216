"""One dump, read into a history."""

import pytest
from nccl.recorder import Recorder

from whyhang.model.code import Frame
from whyhang.model.history import MAX_CALLS, Call, unpack_calls
from whyhang.readers.flight_recorder import read_history

WORLD = {"0": range(4)}


def recent_calls(history, group="0"):
    return [history.calls[place] for place in unpack_calls(history.group(group).recent)]


def test_issued_completed_and_pending_are_told_apart():
    recorder = Recorder(WORLD)
    recorder.record("0", "broadcast", finished=True)
    recorder.record("0", "_all_gather_base", (2, 3), dtype="BFloat16", frames=[("/job/a.py", 7, "f")])
    history = read_history(recorder.dump(), 0)
    log = history.group("0")
    assert (log.issued, log.completed, log.ranks, log.backend) == (2, 1, "0-3", "nccl")
    (pending,) = history.pending
    assert (pending.seq, pending.timeout_s) == (2, 600)
    assert pending.call == Call("all_gather", (2, 3), "bfloat16", (Frame("/job/a.py", 7, "f"),))


@pytest.mark.parametrize(
    ("title", "op"),
    [
        ("all_reduce_barrier", "barrier"),
        ("allreduce_coalesced", "all_reduce"),
        ("_reduce_scatter_base", "reduce_scatter"),
        ("all_gather_into_tensor_coalesced", "all_gather"),
        ("all_to_all", "all_to_all"),
        ("reduce", "reduce"),
        ("gather", "gather"),
    ],
)
def test_operations_get_their_public_names(title, op):
    recorder = Recorder(WORLD)
    recorder.record("0", title)
    assert read_history(recorder.dump(), 0).pending[0].call.op == op


def test_calls_that_differ_only_in_their_site_stay_apart():
    recorder = Recorder(WORLD)
    for line in (1, 2, 1, 1, 2):
        recorder.record("0", "all_reduce", frames=[("/job/a.py", line, "f")], finished=True)
    history = read_history(recorder.dump(), 0)
    assert [call.stack[0].line for call in recent_calls(history)] == [1, 2, 1, 1, 2]
    assert len(history.calls) == 2


# The status of a group that fell out can be found only if the names show the order in which groups were made.
@pytest.mark.parametrize(("name", "issued"), [("1", 1), ("5c1f09e7a3", None)])
def test_a_wrapped_ring_keeps_its_numbers(name, issued):
    recorder = Recorder({**WORLD, name: (0, 1)}, size=5)
    recorder.record(name, "broadcast", finished=True)
    for _ in range(20):
        recorder.record("0", "all_reduce", finished=True)
    history = read_history(recorder.dump(), 0)
    assert (history.group("0").issued, len(recent_calls(history))) == (20, 5)
    assert history.group(name).issued == issued


def test_a_group_that_was_never_used_has_issued_nothing():
    recorder = Recorder({**WORLD, "1": (0, 1)})
    recorder.record("0", "all_reduce", finished=True)
    assert read_history(recorder.dump(), 0).group("1").issued == 0


def test_a_finished_collective_vouches_for_those_before_it():
    recorder = Recorder(WORLD)
    recorder.record("0", "all_reduce")
    recorder.record("0", "all_reduce", finished=True)
    assert read_history(recorder.dump(), 0).pending == ()


def test_a_retired_operation_that_never_completed_timed_out():
    recorder = Recorder(WORLD)
    recorder.record("0", "all_reduce")["retired"] = True
    assert read_history(recorder.dump(), 0).pending[0].timed_out


def test_pending_operations_keep_their_order_across_groups_and_peers_become_global():
    recorder = Recorder({**WORLD, "pipe": (1, 3)})
    recorder.record("0", "all_reduce")
    recorder.record("pipe", "recv 0<-1")
    recorder.record("0", "all_reduce")
    pending = read_history(recorder.dump(), 1).pending
    assert [(p.group, p.seq, p.peer) for p in pending] == [("0", 1, None), ("pipe", None, 3), ("0", 2, None)]


@pytest.mark.parametrize("only_active", [False, True])
def test_only_the_unfinished_batch_of_transfers_is_pending(only_active):
    recorder = Recorder(WORLD)
    for peer, finished in ((1, True), (2, False)):
        recorder.record("0", f"send 0->{peer}", batched=True)
        recorder.record("0", f"recv 0<-{peer}", batched=True)
        recorder.record("0", "coalesced", finished=finished)
    pending = read_history(recorder.dump(only_active=only_active), 0).pending
    assert [(p.call.op, p.peer) for p in pending] == [("send", 2), ("recv", 2)]


def test_an_autograd_thread_marks_its_call_as_backward():
    recorder = Recorder(WORLD)
    recorder.record("0", "all_reduce")["thread_name"] = "pt_autograd_0"
    assert read_history(recorder.dump(), 0).pending[0].call.in_backward


def test_the_format_of_torch_2_2_is_read():
    entry = {"seq_id": 9, "pg_id": 0, "profiling_name": "nccl:all_reduce", "input_sizes": [[4]], "state": "started"}
    history = read_history({"version": "1.0", "entries": [entry]}, 0)
    assert (history.group("0").issued, history.pending[0].seq) == (9, 9)


def test_more_distinct_calls_than_the_table_holds_lose_the_oldest():
    recorder = Recorder(WORLD, size=MAX_CALLS + 10)
    for size in range(MAX_CALLS + 10):
        recorder.record("0", "all_to_all", (size,), finished=size < MAX_CALLS + 9)
    history = read_history(recorder.dump(), 0)
    assert recent_calls(history)[-1].shape == history.pending[0].call.shape == (MAX_CALLS + 9,)
