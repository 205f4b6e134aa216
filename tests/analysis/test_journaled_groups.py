"""A group's journal stops where its numbers could mislead, or where it would cost too much."""

import os

import pytest

from whyhang.collect.journal_memory import JournalMemory
from whyhang.collect.journals import read_journal
from whyhang.probe import group_logs, journal
from whyhang.probe.group_logs import FREE_CALLS, Log
from whyhang.probe.state import STATE

STACK = (("/job/train.py", 3, "step"),)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FOLDER", str(tmp_path))
    monkeypatch.setattr(group_logs, "JOURNAL", journal.Journal())
    monkeypatch.setattr(STATE, "journal_stop", None)
    monkeypatch.setattr(STATE, "unsaved", False)
    memory = JournalMemory()
    memory.open(tmp_path)
    yield memory
    memory.close()


def call(log):
    group_logs.JOURNAL.add(log.series, ("all_reduce", (1,), "float32"), None, stack=STACK)


@pytest.mark.parametrize(
    ("backend", "event", "stop"),
    [
        ("nccl", "captured_collectives", ("graph", 0)),
        ("gloo", "captured_collectives", None),
        ("nccl", "lost_count", ("join", 0)),
        ("gloo", "lost_count", ("join", 0)),
    ],
)
def test_it_stops_for_good_once_calls_go_unseen(memory, monkeypatch, backend, event, stop):
    log = Log("0", "0", backend, trials=0)
    states = []
    for has_happened in (False, True, False):
        monkeypatch.setattr(STATE, event, has_happened)
        log.review_journal()
        states.append(log.is_journaled)
    assert states == [True, not stop, not stop]
    assert STATE.journal_stop == stop


def test_a_journal_that_cannot_be_opened_says_so(memory, tmp_path):
    (tmp_path / "journals").unlink()
    call(Log("0", "0", "gloo", trials=0))
    assert STATE.journal_stop == ("memory", 0)


@pytest.mark.parametrize(("backend", "rate", "goes_on"), [("nccl", 0, False), ("nccl", 10**9, True), ("gloo", 0, True)])
def test_on_nccl_it_stops_when_calls_come_too_fast(memory, monkeypatch, backend, rate, goes_on):
    monkeypatch.setattr(group_logs, "MAX_CALLS_A_SECOND", rate)
    log = Log("0", "0", backend, trials=0)
    for _ in range(FREE_CALLS):
        call(log)
    log.review_journal()
    assert log.is_journaled
    call(log)
    log.review_journal()
    assert (log.is_journaled, STATE.journal_stop) == (goes_on, None if goes_on else ("rate", 0))


def test_only_calls_on_gloo_are_kept_as_evidence_of_an_abort(memory):
    call(Log("0", "0", "nccl", trials=0))
    assert read_journal(memory.read(os.getpid()), came_at=STATE.came_at, members={}) is None
    call(Log("0/gloo", "0", "gloo", trials=0))
    found = read_journal(memory.read(os.getpid()), came_at=STATE.came_at, members={})
    assert [log.name for log in found.history.groups] == ["0/gloo"]
