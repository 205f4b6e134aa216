"""Supervisors' dealings through a real folder, with made-up evidence and a quick pulse."""

import os
import threading

import msgspec
import pytest
from cluster.made_up import node, waiting
from harness import wait_for
from msgspec.structs import replace

from whyhang.cluster import folder_backend, heartbeats, peers
from whyhang.cluster.exchange import Exchange
from whyhang.cluster.identity import Identity
from whyhang.cluster.membership import node_ranks_of
from whyhang.cluster.merge import merge, of_the_latest_launch
from whyhang.diagnosing import diagnose
from whyhang.model.code import Frame
from whyhang.model.evidence import Ending
from whyhang.model.process import Error, Exit


@pytest.fixture
def join(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeats, "PERIOD_S", 0.02)
    joined = []

    def join(evidence, root=tmp_path):
        joined.append(exchange := Exchange(root, Identity("job", True), evidence.node, notifies=True))
        exchange.set_ranks(node_ranks_of(evidence))
        if root == tmp_path:
            wait_for(lambda: beat_of(root, evidence.node) and beat_of(root, evidence.node).count > 2)
        return exchange

    yield join
    for exchange in joined:
        exchange.leave(worth_keeping=True)


def beat_of(root, name):
    path = root / "job" / f"{name}.beat"
    return heartbeats.read_beat(path).beat if path.exists() else None


def settled(exchange):
    return wait_for(lambda: exchange.listen() or ((view := exchange.view()).settled and view), deadline_s=30)


def leave_a_beat(root, evidence, written):
    beat = heartbeats.Beat(heartbeats.FORMAT, evidence.node, node_ranks_of(evidence))
    path = root / "job" / f"{evidence.node}.beat"
    path.write_bytes(msgspec.json.encode(beat))
    os.utime(path, (written, written))


def test_a_heartbeat_keeps_the_names_that_other_versions_read():
    written = b'{"format":1,"host":"a","seat":{"ranks":"0-1","world_size":4}}'
    beat = heartbeats.parse_beat(written)
    assert (beat.node_ranks.members, msgspec.json.encode(beat)) == ((0, 1), written)


def test_evidence_is_merged_whatever_the_clocks_say(join):
    own, other = node("a", [0, 1], 4), node("b", [2, 3], 4, odd=[3], taken_at=-1e6)
    ours, theirs = join(own), join(other)
    ours.listen()
    assert not ours.view().settled
    theirs.publish(other)
    assert diagnose(settled(ours).merged_with(own)).findings[0].culprit_ranks == (3,)


def test_a_capture_is_dropped_once_its_node_has_moved_on(join):
    own, other = node("a", [0, 1], 4), node("b", [2, 3], 4, odd=[3])
    ours, theirs = join(own), join(other)
    theirs.publish(other)
    assert settled(ours).captures
    wait_for(lambda: theirs.note_progress() or ours.listen() or ours.heard_progress())
    assert not ours.view().captures


@pytest.mark.parametrize(
    ("written", "third", "verdict"), [(2e9, False, "hung"), (1, False, "unknown"), (2e9, True, "unknown")]
)
def test_a_silent_node_is_the_suspect_only_if_it_is_of_this_launch_and_all_others_are_seen(
    join, tmp_path, monkeypatch, written, third, verdict
):
    monkeypatch.setattr(peers, "SILENT_S", 1.0)
    size = 3 if third else 2
    own = node("a", [0], size)
    own = replace(own, stall=replace(own.stall, patience_s=0.5))
    ours = join(own)
    leave_a_beat(tmp_path, node("b", [1], size), written)
    diagnosis = diagnose(settled(ours).merged_with(own))
    assert (diagnosis.verdict, diagnosis.findings[0].culprit_ranks) == (verdict, (1,) * (verdict == "hung"))


def test_a_folder_that_hangs_is_a_gap_and_silences_nobody(join, monkeypatch):
    own, other = node("a", [0], 2), node("b", [1], 2)
    ours, theirs, thaw = join(own), join(other), threading.Event()
    theirs.publish(other)
    assert settled(ours).captures
    with monkeypatch.context() as frozen:
        frozen.setattr(folder_backend, "_DEADLINE_S", 0.05)
        frozen.setattr(peers, "SILENT_S", 0.0)
        frozen.setattr(os, "listdir", lambda path: thaw.wait() and [])
        ours.listen()
        ours.listen()
        ours.publish(own)
        diagnosis = diagnose(ours.view().merged_with(own))
    thaw.set()
    assert (diagnosis.verdict, diagnosis.findings[0].culprit_ranks) == ("unknown", ())
    assert any("shared folder" in gap.why for gap in diagnosis.gaps)
    assert wait_for(lambda: settled(ours).captures)


def test_files_that_are_not_ours_are_passed_over(join, tmp_path):
    own, other = node("a", [0], 2), node("b", [1], 2)
    ours, theirs = join(own), join(other)
    os.mkfifo(tmp_path / "job" / "pipe.beat")
    (tmp_path / "job" / "folder.beat").mkdir()
    for number, text in enumerate(["", "{", '{"format":2,"host":"c"}', '{"format":1,"host":"c","seat":{"ranks":"x"}}']):
        (tmp_path / "job" / f"{number}.beat").write_text(text)
    theirs.publish(other)
    assert [capture.node for capture in settled(ours).captures] == ["b"]


def test_the_lowest_rank_notifies_unless_it_has_nothing_to_say(join):
    first, second = join(node("z", [0], 2)), join(node("a", [1], 2))
    first.listen()
    second.listen()
    assert (first.should_notify(0), second.should_notify(0), second.should_notify(second.grace_s)) == (True, None, True)
    second.declare(notified=True)
    wait_for(lambda: first.listen() or first.should_notify(0) is False)


def test_saved_evidence_of_an_earlier_launch_is_left_out():
    earlier = [
        node("a", [0], 3, peers=("b", "c")),
        node("b", [1], 3, peers=("a", "c")),
        node("c", [2], 3, peers=("a",)),
    ]
    later = [node("d", [0], 3, taken_at=2000.0, peers=("e",)), node("e", [1], 3, taken_at=10.0, peers=("d",))]
    assert {kept.node for kept in of_the_latest_launch([*earlier, *later])} == {"d", "e"}
    assert [kept.node for kept in of_the_latest_launch([*earlier, replace(later[0], peers=None)])] == ["d"]


def dead(rank, status, message=None):
    errors = (Error("RuntimeError", message, "fatal", (Frame("/proj/train.py", 7, "main"),)),) if message else ()
    return replace(waiting(rank, 5, "b"), state="exited", exit=Exit(status), threads=(), history=None, errors=errors)


@pytest.mark.parametrize("ended", [False, True])
def test_ranks_that_lost_a_peer_or_were_ended_after_it_are_victims(ended):
    gone = (dead(1, -15), dead(2, 1, "Connection closed by peer"), dead(3, 1, "a bad sample"), dead(4, -15))
    other = replace(node("b", [], 5), processes=gone, stall=None, ending=Ending(1))
    evidence = merge([node("a", [0], 5), other])
    diagnosis = diagnose(replace(evidence, stall=None) if ended else replace(evidence, ending=None))
    assert [(finding.cause, finding.culprit_ranks) for finding in diagnosis.findings] == [("rank_died", (3,))]


def test_a_node_that_has_only_victims_blames_nobody():
    own = node("b", [0], 5)
    own = replace(own, processes=(*own.processes, dead(1, -15), dead(2, 1, "Connection closed by peer")))
    for evidence in (own, replace(own, stall=None, ending=Ending(1))):
        assert not any(finding.culprit_ranks for finding in diagnose(evidence).findings)
