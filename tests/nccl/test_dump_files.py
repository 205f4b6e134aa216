"""Folders of dumps as people have them: named in any way, incomplete, damaged or hostile."""

import os
import pickle

import pytest
from nccl.recorder import one_rank_absent, write_dumps

from whyhang.model.errors import InputError
from whyhang.readers.dump_workers import MAX_DUMP_BYTES
from whyhang.readers.dumps import looks_like_dump, read_dumps


def issued(evidence):
    return {p.rank: p.history and p.history.group("0").issued for p in evidence.processes}


@pytest.mark.parametrize(
    "name", ["nccl_trace_rank_{}", "_dump_{}", "{}", "rank{}_attempt7.pkl", "job881{}", "fr.{}.20260101", "t_{}.json"]
)
def test_ranks_come_from_any_file_name(tmp_path, name):
    write_dumps(one_rank_absent(12), tmp_path, name, as_json=name.endswith("json"))
    evidence = read_dumps([tmp_path])
    assert issued(evidence) == {rank: 3 if rank == 2 else 4 for rank in range(12)}
    assert {p.world_size for p in evidence.processes} == {12}
    assert evidence.gaps == ()


def test_a_list_of_files_reads_as_their_folder_does(tmp_path):
    write_dumps(one_rank_absent(), tmp_path)
    assert read_dumps(sorted(tmp_path.iterdir(), reverse=True)) == read_dumps([tmp_path])


def test_what_lies_beside_the_dumps_is_left_alone(tmp_path):
    write_dumps(one_rank_absent(), tmp_path)
    write_dumps(one_rank_absent(), tmp_path, "trace_{}.json", as_json=True)
    (tmp_path / "train.log").write_text("step 1\n")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(range(3)))
    os.mkfifo(tmp_path / "trace_0.pipe")
    evidence = read_dumps([tmp_path])
    assert issued(evidence) == {0: 4, 1: 4, 2: 3, 3: 4}
    assert [gap.what for gap in evidence.gaps] == ["model.pkl"]
    assert not looks_like_dump(tmp_path / "train.log")


def test_ranks_share_what_is_equal_between_them(tmp_path):
    first, second, *_ = read_dumps([write_dumps(one_rank_absent(), tmp_path)]).processes
    assert first.history.calls is second.history.calls


def test_a_missing_dump_is_a_gap(tmp_path):
    (write_dumps(one_rank_absent(), tmp_path) / "trace_3").unlink()
    (gap,) = read_dumps([tmp_path]).gaps
    assert (gap.what, gap.why) == ("the collectives of rank 3", "no dump")


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(("kept", "why"), [(0, "empty"), (1, "cut short"), (5, "cut short"), (400, "cut short")])
def test_a_dump_that_was_not_written_out_is_a_gap(tmp_path, as_json, kept, why):
    os.truncate(write_dumps(one_rank_absent(), tmp_path, as_json=as_json) / "trace_2", kept)
    evidence = read_dumps([tmp_path])
    assert issued(evidence) == {0: 4, 1: 4, 2: None, 3: 4}
    assert why in evidence.gaps[0].why


def test_two_dumps_of_one_rank_are_refused(tmp_path):
    folders = [write_dumps(one_rank_absent(), tmp_path / name) for name in ("monday", "tuesday")]
    with pytest.raises(InputError, match="both rank 0's dump"):
        read_dumps(folders)


def test_a_folder_without_dumps_is_refused(tmp_path):
    with pytest.raises(InputError, match="no Flight Recorder dump"):
        read_dumps([tmp_path])


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_names_a_global_is_refused_and_not_run(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_dumps(one_rank_absent(), tmp_path)
    (tmp_path / "trace_1").write_bytes(pickle.dumps({"entries": [MakesAFolder()]}, protocol))
    with pytest.raises(InputError, match=r"Refused trace_1: the pickle names 'posix\.mkdir'"):
        read_dumps([tmp_path])
    assert not (tmp_path / "ran").exists()


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    os.truncate(write_dumps(one_rank_absent(), tmp_path) / "trace_1", MAX_DUMP_BYTES + 1)
    with pytest.raises(InputError, match="larger than 128 MiB"):
        read_dumps([tmp_path])


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"})" + b"2\x86" * 80 + b"Ns", id="a key that takes years to hash"),
        pytest.param(b"})" + b"\x85" * 1_000_000 + b"Ns", id="a key that overflows the stack"),
        pytest.param(b"Nr\xff\xff\xff\x7f", id="a memo of 32 GB"),
        pytest.param(b"\x8e" + (1 << 40).to_bytes(8, "little"), id="a string of 1 TB"),
    ],
)
def test_a_pickle_made_to_exhaust_the_reader_costs_one_sentence(tmp_path, body):
    (write_dumps(one_rank_absent(), tmp_path) / "trace_1").write_bytes(b"\x80\x02" + body + b".")
    try:
        said = read_dumps([tmp_path]).gaps[0].why
    except InputError as refusal:
        said = str(refusal)
    assert "trace_1" in said
