"""Meeting the other nodes in the job's own store, for the length of one stall.

The store holds what a shared folder would: each node's heartbeat and capture. In a large job only the node of rank 0,
the leader, reads them. The others, its followers, read its answer, so the traffic grows no faster than the job.
"""

import itertools
import re
import time
import zlib
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from whyhang.cluster import heartbeats
from whyhang.cluster.heartbeats import Beat, HeartbeatWriter, StoredBeat, parse_beat
from whyhang.cluster.packing import inflate, pack
from whyhang.cluster.peers import Peer, PeerTracker
from whyhang.cluster.store_client import FROM_TORCH, MAX_VALUE_BYTES, StoreClient
from whyhang.model import Diagnosis, Evidence, InputError, Process, Record
from whyhang.model.debugging import suppressed
from whyhang.model.ranks import format_ranks, parse_ranks

ALL_READ_UP_TO = 16
"""In a job of up to this many nodes, each reads every other's capture."""
_MAX_CAPTURE_BYTES = 32 << 10
_MAX_BYTES_IN_ALL = 16 << 20
"""How much all the captures may take of the memory of the process that serves the store."""
_MAX_UNPACKED_BYTES = 4 << 20
_MAX_ANNOUNCED_GAPS = 3
_NODE_NAME = re.compile(rb"^[\w.-]{1,100}$", re.M)
# The keys that are not a node's own `beat/NAME` or `capture/NAME`.
_NODES = "nodes"
_LEADER = "leader"
_ANSWER = "answer"


class _Answer(Record, frozen=True):
    """The leader's diagnosis of the whole job."""

    heard: str
    """The ranks that the diagnosis rests on."""
    diagnosis: Diagnosis


def store_of(evidence: Evidence) -> tuple[str, int] | None:
    """Return the address where a rank was told to meet, if it is seen to be connected there. No name is looked up."""
    for process in evidence.processes:
        port = _store_port(process)
        if not port:
            continue
        hosts = set()
        for file in process.files:
            host, _, remote_port = (file.address or "").rpartition(":")
            if remote_port == str(port):
                hosts.add(host)
        if len(hosts) == 1:
            return hosts.pop(), port
    return None


def _store_port(process: Process) -> int | None:
    """Return the port of a process's TCPStore, if its torch speaks the protocol that we do."""
    address = process.rendezvous.address if process.rendezvous else None
    if not address or not address.startswith("tcp://"):
        return None
    major_and_minor = re.findall(r"\d+", process.versions.get("torch", ""))[:2]
    if tuple(int(number) for number in major_and_minor) < FROM_TORCH:
        return None
    with suppressed(ValueError):
        return urlsplit(address).port
    return None


class StoreBackend:
    """The store, made to read like a folder for `PeerTracker`."""

    max_unpacked = _MAX_UNPACKED_BYTES

    def __init__(self, client: StoreClient, is_follower: bool, max_nodes: int) -> None:
        self._client = client
        self._is_follower = is_follower
        self._max_nodes = max_nodes

    def beat(self, name: str) -> StoredBeat:
        return StoredBeat(parse_beat(self._client.get_one(f"beat/{name}")))

    def beats(self, skipping: set[str]) -> dict[str, StoredBeat]:
        listing = self._client.get_one(_LEADER if self._is_follower else _NODES)
        listed = dict.fromkeys(name.decode() for name in _NODE_NAME.findall(listing))
        names = [name for name in listed if name not in skipping]
        names = names[-self._max_nodes :]
        values = self._client.get([f"beat/{name}" for name in names])
        return {name: StoredBeat(parse_beat(data)) for name, data in zip(names, values, strict=True)}

    def captures(self, names: list[str]) -> list[bytes]:
        if self._is_follower:
            return [b"" for _ in names]
        return self._client.get([f"capture/{name}" for name in names])


class _StoreHeartbeatWriter(HeartbeatWriter):
    def __init__(self, client: StoreClient, node: str, beat: Beat) -> None:
        self._client = client
        self._node = node
        super().__init__(Path(f"{node}{heartbeats.SUFFIX}"), beat)

    def _write(self, data: bytes) -> None:
        if self.first_written is None:
            self.first_written = 0  # A store lasts for one launch, so nothing in it is left over.
            self._register()
        self._client.set(f"beat/{self._node}", data)

    def _register(self) -> None:
        is_listed_from_an_earlier_stall = bool(self._client.get_one(f"beat/{self._node}"))
        if not is_listed_from_an_earlier_stall:
            self._client.append(_NODES, f"{self._node}\n".encode())
        if 0 in self.beat.node_ranks.members:
            self._client.set(_LEADER, self._node.encode())

    def _close(self) -> None:
        with suppressed(OSError):
            if not self.beat.ended:
                self._client.set(f"capture/{self._node}", b"")
            self._client.get_one(_LEADER)  # Writes get no reply, and one that is unread could be lost in the close.
        self._client.close()


class StoreSession:
    """One node's connection to the store, with its heartbeat there and what it has heard."""

    def __init__(self, address: tuple[str, int], node: str, *, beat: Beat, node_count: float) -> None:
        self.client = StoreClient(address)
        self._node = node
        self.opened_at = time.monotonic()
        self.is_follower = node_count > ALL_READ_UP_TO and 0 not in beat.node_ranks.members
        self._max_capture_bytes = int(min(_MAX_CAPTURE_BYTES, _MAX_BYTES_IN_ALL / max(node_count, 1)))
        self.heartbeat_writer = _StoreHeartbeatWriter(self.client, node, replace(beat, capture=0))
        backend = StoreBackend(self.client, self.is_follower, max_nodes=max(beat.node_ranks.world_size, 1))
        self._tracker = PeerTracker(self.heartbeat_writer, backend)
        self._answer: Diagnosis | None = None
        self._answer_number: int | None = None
        self.last_heard: list[Peer] = []
        """The peers when any was last heard. They are kept when the store has gone."""

    @property
    def peers(self) -> list[Peer]:
        """The nodes that are here. Nobody is outside a stall, so a node that has fallen silent is only unseen."""
        return [peer for peer in self._tracker.peers if peer.is_alive or peer.beat.ended]

    @property
    def answer(self) -> Diagnosis | None:
        """The leader's diagnosis, for as long as its stall lasts."""
        return self._answer if any(peer.beat.capture for peer in self.peers) else None

    def listen(self) -> bool:
        """Read the store, and return whether another node has made progress."""
        self._tracker.poll()
        peers = self.peers
        if peers:
            self.last_heard = peers
        if peers and self.is_follower:
            self._follow(leader=peers[0])
        return self._tracker.advancing_peer is not None

    def publish(self, evidence: Evidence, header: bytes, number: int) -> None:
        """Put as much of our capture in the store as there is room for."""
        from whyhang.cluster.trimming import smaller_versions

        data = b""
        for version in itertools.chain([replace(evidence, paces=())], smaller_versions(evidence)):
            packed = pack(version)
            if len(packed) <= self._max_capture_bytes:
                data = packed
                break
        with suppressed(OSError):
            self.client.set(f"capture/{self._node}", header + data)
            self.heartbeat_writer.set(capture=number)

    def announce(self, evidence: Evidence, diagnosis: Diagnosis, number: int) -> None:
        """Put a short form of our diagnosis in the store, for the followers."""
        heard = format_ranks(process.rank for process in evidence.processes if process.rank is not None)
        gaps = diagnosis.gaps[:_MAX_ANNOUNCED_GAPS]
        brief = replace(diagnosis, findings=diagnosis.findings[:1], state_groups=(), gaps=gaps, notes=())
        data = zlib.compress(msgspec.json.encode(_Answer(heard, brief)))
        if len(data) > MAX_VALUE_BYTES:
            return
        with suppressed(OSError):
            self.client.set(_ANSWER, data)
            self.heartbeat_writer.set(answer=number)

    def _follow(self, leader: Peer) -> None:
        """Read the leader's answer if it is new. The one that we find on arriving may be of an earlier stall."""
        if leader.beat.answer == self._answer_number:
            return
        is_of_this_stall = self._answer_number is not None
        self._answer_number = leader.beat.answer
        self._answer = self._read_answer(leader) if is_of_this_stall else None

    def _read_answer(self, leader: Peer) -> Diagnosis | None:
        """Return the leader's diagnosis, if it can be read and takes our ranks into account."""
        with suppressed(OSError, InputError, msgspec.MsgspecError, ValueError, RecursionError):
            plain = inflate(self.client.get_one(_ANSWER), "the answer", _MAX_UNPACKED_BYTES)
            answer = msgspec.json.decode(plain, type=_Answer)
            own_ranks = set(self.heartbeat_writer.beat.node_ranks.members)
            if answer.diagnosis.findings and own_ranks <= set(parse_ranks(answer.heard)):
                note = f"This is the answer of {leader.beat.host}, which has the evidence of every node."
                return replace(answer.diagnosis, state_groups=(), notes=(note,))
        return None
