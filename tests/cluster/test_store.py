"""Meeting in a real TCPStore, with made-up evidence."""

import resource
import socket
import threading
import zlib

import pytest
from cluster.made_up import node
from harness import PYTHON, python_of, wait_for
from msgspec.structs import replace

from whyhang.cluster import heartbeats, peers, store_client
from whyhang.cluster.exchange import Exchange
from whyhang.cluster.identity import Identity
from whyhang.cluster.membership import node_ranks_of
from whyhang.cluster.merge import merge
from whyhang.cluster.store_client import StoreClient
from whyhang.cluster.store_session import StoreSession, store_of
from whyhang.diagnosing import diagnose
from whyhang.model import OpenFile, Rendezvous

SERVER = """
import ctypes, datetime, sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, 1, True, datetime.timedelta(seconds=600), use_libuv=sys.argv[1] == "libuv")
store.set("theirs", "kept")
print("port", store.port, flush=True)
ctypes.PyDLL(None).getchar()  # With the GIL held.
print("keys", store.num_keys(), store.get("theirs"), store.get("whyhang/1/list"), flush=True)
"""


def serve(box, python=PYTHON, server="libuv"):
    started = box.start(python, "-W", "ignore", "-c", SERVER, server, stdin=-1)
    started.wait_for_text("\n")
    return started, ("127.0.0.1", int(started.stdout.split()[1]))


@pytest.mark.parametrize(
    ("torch", "server"),
    [
        (None, "libuv"),
        (None, "plain"),
        *((f"torch-2.{minor}", s) for minor in (5, 7, 9, 10, 14) for s in ("libuv", "plain")),
    ],
)
def test_the_client_speaks_to_torchs_server_and_disturbs_nothing(box, torch, server):
    started, address = serve(box, python_of(torch) if torch else PYTHON, server)
    client, large = StoreClient(address), bytes(range(256)) * 400
    client.set("large", large)
    client.append("list", b"a")
    client.append("list", b"b")
    assert client.get(["absent", "large", "list", *["absent"] * 200]) == [b"", large, b"ab", *[b""] * 200]
    client.close()
    started.popen.communicate(b"\n")
    assert (started.stdout.splitlines()[1], started.stderr) == ("keys 4 b'kept' b'ab'", "")


@pytest.mark.parametrize(("reply", "why"), [(b"", "does not answer"), (b"HTTP/1.1 400", "another protocol")])
def test_something_else_on_the_port_is_left_at_once(monkeypatch, reply, why):
    monkeypatch.setattr(store_client, "DEADLINE_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accepted = []
        answering = threading.Thread(target=lambda: accepted.append(listener.accept()[0]) or accepted[0].send(reply))
        answering.start()
        client = StoreClient(listener.getsockname())
        for _ in range(2):
            with pytest.raises(OSError, match=why):
                client.set("key", b"value")
        answering.join()
        with accepted[0] as connection:
            assert b"value" not in connection.recv(4096)


def meeting_at(evidence, address, torch="2.13.0", connected=True):
    files = (OpenFile("socket:[1]", 5, True, True, address=f"{address[0]}:{address[1]}"),) * connected
    seen = {"rendezvous": Rendezvous(f"tcp://master:{address[1]}", False, True), "versions": {"torch": torch}}
    return replace(evidence, processes=tuple(replace(p, files=files, **seen) for p in evidence.processes))


def test_only_a_store_that_a_rank_is_connected_to_is_used():
    own, address = node("a", [0], 2), ("10.0.0.1", 29500)
    assert store_of(meeting_at(own, address)) == address
    assert store_of(meeting_at(own, address, connected=False)) is None
    assert store_of(meeting_at(own, address, torch="2.4.1")) is None


@pytest.fixture
def two_nodes(box, monkeypatch):
    monkeypatch.setattr(heartbeats, "PERIOD_S", 0.05)
    server, address = serve(box)
    parts = [meeting_at(part, address) for part in (node("a", [0, 1], 4), node("b", [2, 3], 4, odd=[3]))]
    exchanges = [Exchange(box.folder / part.node, Identity("job", True, True), part.node, False) for part in parts]
    for exchange, part in zip(exchanges, parts, strict=True):
        exchange.set_ranks(node_ranks_of(part))
        exchange.listen()
        exchange.join_store(part)
        exchange.publish(part)
    ours = exchanges[0]
    wait_for(lambda: ours.listen() or ours.view().captures)
    yield server, address, ours, exchanges[1], lambda: ours.listen() or diagnose(ours.view().merged_with(parts[0]))
    for exchange in exchanges:
        exchange.leave(worth_keeping=False)


def test_a_store_that_is_gone_is_a_gap_and_no_accusation(two_nodes):
    server, _, ours, _, answer = two_nodes
    assert answer().findings[0].culprit_ranks == (3,)
    server.popen.kill()
    wait_for(lambda: ours.listen() or ours.has_lost_the_store)
    assert (answer().verdict, answer().findings[0].culprit_ranks) == ("unknown", ())
    assert any("the job's store fails" in gap.why for gap in answer().gaps)


def test_a_node_that_resumes_takes_its_evidence_back(two_nodes):
    _, address, ours, theirs, answer = two_nodes
    theirs.note_progress()
    theirs.end_stall()
    wait_for(lambda: ours.listen() or ours.heard_progress())
    assert answer().findings[0].culprit_ranks == ()
    wait_for(lambda: StoreClient(address).get(["capture/b"]) == [b""])


@pytest.mark.parametrize(
    "junk", [b"0 9\nnot zlib", b"0 9\n" + zlib.compress(bytes(1 << 25)), bytes(1 << 19)], ids=range(3)
)
def test_what_the_store_holds_is_not_trusted(two_nodes, junk):
    _, address, ours, _, answer = two_nodes
    stranger = StoreClient(address)
    stranger.append("nodes", b"../../x\n\x1b[2J\n")
    stranger.set("capture/b", junk)
    stranger.get(["nodes"])
    ours.end_stall()
    ours.listen()
    ours.join_store(meeting_at(node("a", [0, 1], 4), address))
    wait_for(lambda: ours.listen() or ours.has_lost_the_store or any(peer.has_changed for peer in ours.peers))
    assert (answer().verdict, answer().findings[0].culprit_ranks) == ("unknown", ())


def test_the_traffic_of_a_thousand_nodes_grows_no_faster_than_they_do(box, monkeypatch):
    """A thousand threads that beat would starve each other of the GIL, so a node beats only when it has news."""
    monkeypatch.setattr(heartbeats, "PERIOD_S", 1e6)
    monkeypatch.setattr(peers, "SILENT_S", 1e6)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    box.environment["RES_OPTIONS"] = "attempts:0"  # Or the server would ask DNS for the name of each client.
    count, (_, address) = 1000, serve(box)
    parts = [node(f"n{n}", range(8 * n, 8 * n + 8), 8 * count, odd=[4004]) for n in range(count)]
    beats = (heartbeats.Beat(heartbeats.FORMAT, part.node, node_ranks_of(part)) for part in parts)
    meetings = []
    try:
        for beat in beats:
            meetings.append(StoreSession(address, beat.host, beat=beat, node_count=count))
            meetings[-1].client.get(["nodes"])
        leader, *others = meetings
        wait_for(lambda: leader.listen() or len(leader.peers) == count - 1)
        for meeting, part in zip(meetings, parts, strict=True):
            meeting.publish(part, b"0 1\n", 1)

        def heard():
            leader.listen()
            assert not {meeting.client.failure for meeting in meetings} - {None}
            return sum(bool(peer.evidence) for peer in leader.peers)

        wait_for(lambda: heard() == count - 1, lambda: f"every node, and heard {heard()}", 60)
        for other in others:
            other.listen()
        whole = merge([parts[0], *(peer.evidence for peer in leader.peers)])
        leader.announce(whole, diagnose(whole), 1)
        for other in others:
            wait_for(lambda other=other: other.listen() or other.answer)
        assert {other.answer.findings[0].culprit_ranks for other in others} == {(4004,)}
        moved = [meeting.client.moved_bytes for meeting in meetings]
        print(f"{sum(moved) / 1e6:.0f} MB in all, {sum(meeting.client.queries for meeting in meetings):,} queries")
        assert sorted(moved)[count // 2] < 100_000 and sum(moved) < 200e6
    finally:
        for meeting in meetings:
            meeting.heartbeat_writer.retire()
