"""Files, folders, pastes, long logs and input that is no log."""

import gzip
import io
import random
import sys
from pathlib import Path

import pytest
from logs.writers import MAIN, OUT_OF_MEMORY, answer, each, explain, rank_traceback, steps, timeout, traceback

from whyhang.diagnosing import diagnose
from whyhang.model.errors import InputError
from whyhang.readers.logs import read_logs, sources

HUNG = each(timeout, (0, 1, 3))
BLAMES_RANK_2 = ("hung", "rank_stuck", (2,))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (b"Dear diary,\nnothing happened.\n", "Nothing in"),
        (gzip.compress(HUNG.encode())[:12] + b"\xff" * 99, "damaged gzip"),
        (b"x" * (sources.MAX_LINE_BYTES + 2 * sources.BLOCK_BYTES), "limit of 16 MiB"),
        (gzip.compress(b"\n" * (40 << 20)), "unpacks to over"),
    ],
    ids=["empty", "blank", "binary", "prose", "damaged", "long line", "bomb"],
)
def test_what_is_no_log_gets_one_sentence(tmp_path, content, words):
    with pytest.raises(InputError, match=words) as caught:
        explain(tmp_path, content)
    assert "\n" not in str(caught.value)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(sources.MAX_BYTES + 1)
    read = []
    with pytest.raises(InputError, match="64 GiB"):
        read_logs([tmp_path / "huge.log"], read.append)
    assert not read


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.log"):
        read_logs([tmp_path / "gone.log"])


def test_a_paste_is_read_from_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(HUNG.encode())))
    diagnosis = diagnose(read_logs([Path("-")]))
    assert answer(diagnosis) == BLAMES_RANK_2
    assert diagnosis.findings[0].evidence[0].startswith("stdin:1: ")


def test_a_folder_is_one_job_without_its_checkpoints_and_source(tmp_path):
    for rank in (0, 1, 3):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "stderr.log.gz").write_bytes(gzip.compress(timeout(rank).encode()))
    (tmp_path / "weights.pt").write_bytes(random.Random(0).randbytes(5000))
    (tmp_path / "fit.py").write_text(f"print({OUT_OF_MEMORY!r})\n")
    diagnosis = diagnose(read_logs([tmp_path]))
    assert answer(diagnosis) == BLAMES_RANK_2
    assert "weights.pt is a binary file" in diagnosis.gaps[0].why


@pytest.mark.parametrize(("name", "culprits"), [("rank_5.log", (5,)), ("local_rank_5.log", ()), ("node_rank5.log", ())])
def test_a_file_name_may_give_the_rank(tmp_path, name, culprits):
    (tmp_path / name).write_text(traceback([MAIN], "KeyError: 'mask'"))
    assert diagnose(read_logs([tmp_path / name])).findings[0].culprit_ranks == culprits


def test_a_gzip_file_that_is_still_being_written_is_read(tmp_path):
    assert answer(explain(tmp_path, gzip.compress((HUNG + "\n" * 99).encode())[:-8])) == BLAMES_RANK_2


@pytest.mark.parametrize("before", [20_000, 20_311, 21_777])
def test_lines_deep_in_a_long_log_are_found_and_numbered(tmp_path, before):
    routine = "".join(f"loading shard {n} of the corpus\n" for n in range(before))
    (tmp_path / "long.log").write_text(routine + HUNG + routine)
    read = []
    diagnosis = diagnose(read_logs([tmp_path / "long.log"], read.append))
    assert answer(diagnosis) == BLAMES_RANK_2
    assert f"long.log:{before + 1}: " in diagnosis.findings[0].evidence[0]
    assert sum(read) == (tmp_path / "long.log").stat().st_size


def test_progress_far_behind_an_error_cancels_it(tmp_path):
    log = steps(1, 20_000) + f"[rank0]: skipping: {OUT_OF_MEMORY}\n" + steps(20_001, 60_000) + HUNG
    assert answer(explain(tmp_path, log)) == BLAMES_RANK_2


def test_one_gap_among_thousands_of_ranks(tmp_path):
    diagnosis = explain(tmp_path, each(timeout, set(range(2048)) - {1234}))
    assert answer(diagnosis) == ("hung", "rank_stuck", (1234,))
    assert len(str(diagnosis.findings[0].evidence)) < 3000


def test_quoted_lines_keep_no_secret(tmp_path):
    token = "hf_" + "a1" * 17
    (tmp_path / "job.log").write_text(rank_traceback(1, [MAIN], f"ValueError: bad token {token}"))
    evidence = read_logs([tmp_path / "job.log"])
    assert "bad token" in repr(evidence)
    assert token not in repr(evidence)
