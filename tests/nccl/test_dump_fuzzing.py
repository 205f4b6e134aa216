"""Whatever a dump holds, it is read into evidence that can be saved and diagnosed, or it is named as damaged."""

import json
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nccl.recorder import Recorder

from whyhang.model import storage
from whyhang.model.errors import InputError
from whyhang.model.evidence import Evidence
from whyhang.model.process import Process
from whyhang.readers.dump_bytes import DamagedDump
from whyhang.readers.dumps import read_dumps
from whyhang.readers.flight_recorder import read_history

SCALARS = st.one_of(
    st.sampled_from([None, True, -1, 0, 2, 1 << 62, -(1 << 63) + 1, 1 << 70, 1.5, float("nan"), b"x", "\ud800", ""]),
    st.sampled_from(["0", "pipe", "[]", "[0, 0]", "[9999999]", "completed", "gloo:send", "nccl:recv 0<-7", "²"]),
)
VALUES = st.one_of(SCALARS, st.lists(SCALARS, max_size=2), st.sampled_from([{}, [[]], [{}], [[1 << 62] * 2] * 2]))


def rich_dump():
    recorder = Recorder({"0": range(2), "pipe": (0, 1), "idle": (0, 1)})
    recorder.record("0", "all_reduce", frames=[("/job/a.py", 3, "f")], finished=True)
    recorder.record("pipe", "send 0->1", batched=True)
    recorder.record("pipe", "coalesced")
    recorder.record("0", "all_gather", frames=[("/job/a.py", 4, "f")])
    return json.loads(json.dumps(recorder.dump()))


def slots(node):
    keys = ()
    if isinstance(node, dict):
        keys = list(node)
    elif isinstance(node, list):
        keys = range(len(node))
    for key in keys:
        yield node, key
        yield from slots(node[key])


def assert_usable(evidence):
    assert storage.decode(storage.encode(evidence), "saved") == evidence


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(st.lists(st.tuples(st.randoms(use_true_random=True), VALUES, st.booleans()), min_size=1, max_size=2))
def test_any_value_in_any_field(changes):
    dump = rich_dump()
    places = list(slots(dump))
    for chooser, value, remove in changes:
        node, key = chooser.choice(places)
        if remove and isinstance(node, dict):
            node.pop(key, None)
        else:
            node[key] = value
    try:
        history = read_history(dump, 0, now=0.0)
    except DamagedDump:
        return
    assert_usable(
        Evidence("dumps", (Process(0, 2, history=history), Process(1, 2, history=read_history(rich_dump(), 1))))
    )


@pytest.mark.parametrize("serialise", [lambda dump: pickle.dumps(dump, 2), lambda dump: json.dumps(dump).encode()])
def test_any_bytes_changed(tmp_path, serialise):
    chooser = random.Random(0)
    sound = serialise(rich_dump())
    for rank in range(500):
        data = bytearray(sound)
        for _ in range(chooser.choice([1, 1, 4])):
            data[chooser.randrange(len(data))] = chooser.choice([chooser.randrange(256), *b"0129"])
        (tmp_path / f"trace_{rank}").write_bytes(data)
    files = sorted(tmp_path.iterdir())
    read = 0
    for start in range(0, len(files), 10):
        try:
            evidence = read_dumps(files[start : start + 10])
        except InputError as refusal:
            assert str(refusal).startswith("Refused")
        else:
            assert_usable(evidence)
            read += sum(process.history is not None for process in evidence.processes)
    assert read > 50
