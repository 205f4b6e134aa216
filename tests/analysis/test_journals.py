"""A journal is read as it was written, and only a clash that can have ended the job clears the aborted rank."""

import os
import signal

import pytest
from msgspec.structs import replace

from whyhang.collect.journal_memory import JournalMemory
from whyhang.collect.journals import read_journal
from whyhang.diagnosing import diagnose
from whyhang.model import Call, Ending, Evidence, Exit, Frame, GroupLog, History, Process, Rendezvous
from whyhang.model.history import pack_calls
from whyhang.probe import journal
from whyhang.probe.journal_layout import RING

STACK = (("/job/trainé\udce9.py", 3, "step"), ("/job/main.py", 9, "<module>"))


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FOLDER", str(tmp_path))
    memory = JournalMemory()
    memory.open(tmp_path)
    yield memory
    memory.close()


def sizes_in(memory, came_at=0.0):
    found = read_journal(memory.read(os.getpid()), came_at=came_at, members={})
    if found is None:
        return None
    (log,) = found.history.groups
    calls = (found.history.call_at(log, seq) for seq in range(1, log.issued + 1))
    return [call.shape[0] if call else None for call in calls]


def write(writer, sizes):
    for size in sizes:
        writer.add(writer.series("0"), ("all_reduce", (size,), "float32"), None, stack=STACK)


def test_the_last_calls_are_kept_under_their_numbers(memory):
    write(journal.Journal(), range(RING + 5))
    assert sizes_in(memory) == [None] * (RING + 5 - 1024) + list(range(RING + 5 - 1024, RING + 5))


def test_a_withdrawn_call_gives_way_to_the_next(memory):
    writer = journal.Journal()
    write(writer, [1, 2])
    writer.series("0").withdraw()
    assert sizes_in(memory) == [1, 2]
    write(writer, [3])
    assert sizes_in(memory) == [1, 3]


def test_a_journal_is_of_one_launch_and_can_be_freed(memory):
    writer = journal.Journal()
    write(writer, [1, 2])
    assert sizes_in(memory, came_at=1.0) is None
    writer.reset()
    write(writer, [3])
    assert sizes_in(memory) == [3]
    memory.forget(os.getpid())
    assert sizes_in(memory) is None


def test_a_file_that_is_not_the_supervisors_memfd_is_left_alone(memory, tmp_path):
    with open(tmp_path / "weights", "wb") as stranger:
        (tmp_path / "journals").write_text(f"/proc/self/fd/{stranger.fileno()}")
        write(journal.Journal(), [1])
    assert (tmp_path / "weights").stat().st_size == 0


def call(line, size, op="all_reduce"):
    return Call(op, (size,), "float32", (Frame("/job/train.py", line, "main"),))


def rank(number, calls, status, joined_at=2.0):
    table = tuple(dict.fromkeys(calls))
    recent = pack_calls(map(table.index, calls))
    log = GroupLog("0", ranks="0-1", backend="gloo", issued=len(calls), recent=recent, by_probe=True)
    return Process(
        rank=number,
        world_size=2,
        pid=100 + number,
        state="exited",
        exit=Exit(status, 10.0),
        probed=True,
        rendezvous=Rendezvous(joined=True, came_at=joined_at - 1, joined_at=joined_at),
        journal=History("probe", table, (log,), completion_known=False, order=recent),
    )


def answer(aborted, ended):
    evidence = Evidence("run", (aborted, ended), ending=Ending(status=1))
    finding = diagnose(evidence).findings[0]
    return finding.cause, finding.culprit_ranks


COUNT, LOSS, GRADIENTS = call(1, 1), call(2, 1), call(3, 256)
STEPS = [COUNT, LOSS, GRADIENTS] * 5
ABORTED = rank(0, [*STEPS, COUNT, LOSS], -signal.SIGABRT)
SKIPPED = rank(1, [*STEPS, LOSS, GRADIENTS], -signal.SIGTERM)


def test_a_skipped_call_is_found_before_the_one_that_aborted():
    assert answer(ABORTED, SKIPPED) == ("collective_mismatch", (1,))


def test_it_is_found_too_where_a_shell_has_kept_the_ranks_statuses():
    aborted, ended = (replace(process, exit=Exit(None, 10.0)) for process in (ABORTED, SKIPPED))
    assert answer(aborted, ended) == ("collective_mismatch", (1,))


@pytest.mark.parametrize(
    "peer",
    [
        replace(SKIPPED, journal=None),
        rank(1, [*STEPS, LOSS, GRADIENTS], -signal.SIGTERM, joined_at=0.5),
        rank(1, [*STEPS, COUNT, LOSS, call(4, 1, "barrier")], -signal.SIGTERM),
    ],
    ids=["no journal", "an earlier launch", "a call after the last that both made"],
)
def test_without_a_clash_the_peer_is_not_blamed(peer):
    assert answer(ABORTED, peer) == ("rank_died", ())


def test_calls_that_have_always_differed_did_not_abort_the_job():
    receiver = rank(0, [call(1, 8, "broadcast")] * 100, -signal.SIGABRT)
    root = rank(1, [call(1, 4, "broadcast")] * 100, -signal.SIGTERM)
    assert answer(receiver, root) == ("rank_died", ())
