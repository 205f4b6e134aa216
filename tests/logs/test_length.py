"""A long log has the answer of a short one."""

import os
import pty
import random
import select
import subprocess

import pytest
from harness import WHYHANG, wait_for
from logs.writers import (
    GLOO_TIMEOUT,
    IN_ALL_REDUCE,
    MAIN,
    STEP,
    answer,
    each,
    explain,
    init,
    nccl,
    rank_traceback,
    steps,
    timeout,
    traceback,
)

from whyhang.readers.logs import keeping, read_logs, scan

TIME_OUTS = each(rank_traceback, (0, 1, 3), IN_ALL_REDUCE, GLOO_TIMEOUT)


def caught(count, label, places=1):
    frames = ([("/proj/data.py", 1 + n % places, "load")] for n in range(count))
    return "".join(traceback(stack, f"OSError: cannot read sample {n}", label) for n, stack in enumerate(frames))


@pytest.mark.extended
@pytest.mark.parametrize("places", [1, 21_000])
def test_21000_caught_errors_do_not_change_the_culprit(tmp_path, places):
    first = traceback([STEP], "ValueError: bad", "[rank2]: ") + caught(1, "[rank2]: ")
    diagnosis = explain(tmp_path, first + caught(21_000, "[rank0]: ", places) + TIME_OUTS)
    assert answer(diagnosis) == answer(explain(tmp_path, first + TIME_OUTS)) == ("hung", "swallowed_exception", (2,))
    assert [gap.what.startswith("some lines up to") for gap in diagnosis.gaps] == [True] * (places > 1)


@pytest.mark.extended
@pytest.mark.parametrize(("places", "errors_a_step"), [(1, 1), (1, 50), (21_000, 1)])
def test_21000_errors_that_the_job_got_over_are_no_cause(tmp_path, places, errors_a_step):
    lines = []
    for number in range(21_000):
        if number % errors_a_step == 0:
            lines.append(steps(number + 1, number + 1))
        frames = [("/proj/data.py", 1 + number % places, "load")]
        lines.append(rank_traceback(0, frames, f"OSError: cannot read sample {number}"))
    diagnosis = explain(tmp_path, "".join(lines) + each(timeout, (1, 2)) + timeout(3, op="BROADCAST"))
    assert answer(diagnosis) == ("hung", "collective_mismatch", (3,))
    assert any("so it is not taken for a cause" in note for note in diagnosis.notes)


@pytest.mark.parametrize("ending", [TIME_OUTS, rank_traceback(2, [MAIN], "KeyError: 3")], ids=["hang", "death"])
def test_the_ending_outlasts_any_noise_around_it(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(keeping, "MAX_OF_A_KIND", 20)
    monkeypatch.setattr(keeping, "_FIRST_KEPT", 2)
    noise = caught(100, "[rank0]: ", 100)
    diagnosis = explain(tmp_path, noise + steps(1, 5) + ending + noise)
    assert answer(diagnosis) == answer(explain(tmp_path, ending))
    assert (diagnosis.findings[0].culprit_ranks, len(diagnosis.gaps)) == ((2,), 1)


def test_a_rank_whose_time_out_was_dropped_is_not_called_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "MAX_OF_AN_ENDING", 7)
    monkeypatch.setattr(keeping, "_FIRST_KEPT", 2)
    diagnosis = explain(tmp_path, "".join(timeout(rank).partition("\n")[0] + "\n" for rank in range(8)))
    assert (answer(diagnosis), len(diagnosis.gaps)) == (("hung", "unknown", ()), 1)


@pytest.mark.parametrize("seed", range(4))
def test_sifting_out_calls_reads_what_the_rules_read(tmp_path, monkeypatch, seed):
    rng, lines, counts = random.Random(seed), [each(init, range(3), 3)], [0, 0, 0]
    for step in range(3000):
        rank, op = rng.randrange(3), rng.choice(("AllReduce", "AllReduce", "Broadcast", "Send"))
        line = nccl(
            rank,
            f"NCCL INFO {op}: opCount {counts[rank]:x} sendbuff (nil) recvbuff 0x7f00 count {rng.randrange(3)}"
            f" datatype 7 op 0 root 0 comm 0x55{rank} [nranks=3] stream 0x99",
        ).replace(":90", rng.choice((":90", ":95")))
        counts[rank] += op != "Send"
        if rng.random() < 0.0004:
            line, counts[rank] = init(rank, 3), 0
        elif rng.random() < 0.0004:
            line = line.replace("INFO", "\x1b[0mINFO")
        lines += [rng.choice(("", "", steps(step + 1, step + 1), "\r 5%|█| 5/99 [00:07<00:10]\r")), line]
    (path := tmp_path / "job.log").write_bytes("".join(lines).encode())

    def communicators(read_in_full):
        monkeypatch.setattr(scan, "_READ_IN_FULL_BYTES", read_in_full)
        return sorted((e.rank, e.values, e.quote) for e in read_logs([path]).events if e.kind == "comm")

    sifted = communicators(1 << 16)
    assert sifted == communicators(1 << 30)
    assert [int(values["issued"]) for _, values, _ in sifted] == counts


def test_slow_reading_shows_a_progress_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    shown = bytearray()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen([WHYHANG, "explain", "-"], stderr=terminal, **options) as explaining:

        def feed_and_check():
            explaining.stdin.write(steps(1, 3000).encode())
            while select.select([screen], [], [], 0)[0]:
                shown.extend(os.read(screen, 1 << 16))
            return b"Reading logs" in shown

        wait_for(feed_and_check, "the bar")
        report = explaining.communicate(TIME_OUTS.encode())[0]
    os.close(screen)
    os.close(terminal)
    assert b"Rank 2 alone" in report


def test_a_huge_message_has_the_answer_of_a_short_one(tmp_path):
    huge = rank_traceback(2, [MAIN], f"KeyError: {'token=' * 200_000}")
    assert answer(explain(tmp_path, huge + TIME_OUTS)) == answer(
        explain(tmp_path, rank_traceback(2, [MAIN], "KeyError: 3") + TIME_OUTS)
    )


def test_the_hole_of_a_truncated_log_is_jumped_over(tmp_path):
    with (tmp_path / "job.log").open("wb") as log:
        log.seek(2 << 30)
        log.write(TIME_OUTS.encode())
    assert [process.rank for process in read_logs([tmp_path / "job.log"]).processes] == [0, 1, 3]
