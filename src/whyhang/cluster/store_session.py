"""Meeting the other nodes in the job's own store, for the length of one stall.

The store holds what a shared folder would: each node's beat and capture. In a large job only the node of rank 0 reads
them, and the others read its answer, so the traffic grows no faster than the job.
"""

import contextlib
import itertools
import re
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from whyhang.cluster import heartbeats
from whyhang.cluster.heartbeats import Beat, HeartbeatWriter, parse_beat
from whyhang.cluster.packing import inflate, pack
from whyhang.cluster.peers import Peer, PeerTracker
from whyhang.cluster.store_client import FROM_TORCH, MAX_VALUE_BYTES, StoreClient
from whyhang.model import Diagnosis, Evidence, InputError, Record
from whyhang.model.ranks import format_ranks, parse_ranks

ALL_READ_UP_TO = 16
_MAX_CAPTURE_BYTES, _MAX_BYTES_IN_ALL = 32 << 10, 16 << 20
_MAX_UNPACKED = 4 << 20
_NAME = re.compile(rb"^[\w.-]{1,100}$", re.M)
_LEADER = "leader"


class _Answer(Record, frozen=True):
    heard: str
    """The ranks that it rests on."""
    diagnosis: Diagnosis


def store_of(evidence: Evidence) -> tuple[str, int] | None:
    """Where a rank was told to meet, if it is seen to be connected there. No name is looked up."""
    for process in evidence.processes:
        meeting, version = process.rendezvous, re.findall(r"\d+", process.versions.get("torch", ""))[:2]
        if meeting and (meeting.address or "").startswith("tcp://") and tuple(map(int, version)) >= FROM_TORCH:
            with contextlib.suppress(ValueError):
                port = urlsplit(meeting.address or "").port
                ends = (file.address.rpartition(":") for file in process.files if file.address)
                if port and len(hosts := {host for host, _, theirs in ends if theirs == str(port)}) == 1:
                    return hosts.pop(), port
    return None


class StoreBackend:
    """The store, as `PeerTracker` reads a folder."""

    max_unpacked = _MAX_UNPACKED

    def __init__(self, client: StoreClient, follows: bool, most: int) -> None:
        self._client, self._follows, self._most = client, follows, most

    def beat(self, name: str) -> tuple[Beat | None, float]:
        return parse_beat(self._client.get([f"beat/{name}"])[0]), 0

    def beats(self, skipping: set[str]) -> dict[str, tuple[Beat | None, float]]:
        listed = (name.decode() for name in _NAME.findall(self._client.get([_LEADER if self._follows else "nodes"])[0]))
        names = [name for name in dict.fromkeys(listed) if name not in skipping][-self._most :]
        read = self._client.get([f"beat/{name}" for name in names])
        return {name: (parse_beat(data), 0) for name, data in zip(names, read, strict=True)}

    def captures(self, names: list[str]) -> list[bytes]:
        return [b""] * len(names) if self._follows else self._client.get([f"capture/{name}" for name in names])


class _StoreHeartbeatWriter(HeartbeatWriter):
    def __init__(self, client: StoreClient, node: str, beat: Beat) -> None:
        self._client, self._node = client, node
        super().__init__(Path(f"{node}{heartbeats.SUFFIX}"), beat)

    def _write(self, data: bytes) -> None:
        client, node = self._client, self._node
        if self.first_written is None:
            self.first_written = 0  # A store lasts for one launch, so nothing in it is left over.
            if not client.get([f"beat/{node}"])[0]:
                client.append("nodes", f"{node}\n".encode())
            if 0 in self.beat.node_ranks.members:
                client.set(_LEADER, node.encode())
        client.set(f"beat/{node}", data)

    def _rest(self) -> None:
        with contextlib.suppress(OSError):
            if not self.beat.ended:
                self._client.set(f"capture/{self._node}", b"")
            self._client.get([_LEADER])  # Writes get no reply, and one that is unread could be lost in the close.
        self._client.close()


class StoreSession:
    def __init__(self, address: tuple[str, int], node: str, beat: Beat, nodes: float) -> None:
        self.client, self._node, self.opened_at = StoreClient(address), node, time.monotonic()
        self.follows = nodes > ALL_READ_UP_TO and 0 not in beat.node_ranks.members
        self._room = int(min(_MAX_CAPTURE_BYTES, _MAX_BYTES_IN_ALL / max(nodes, 1)))
        self.heartbeat_writer = _StoreHeartbeatWriter(self.client, node, replace(beat, capture=0))
        self._tracker = PeerTracker(
            self.heartbeat_writer, StoreBackend(self.client, self.follows, max(beat.node_ranks.world_size, 1))
        )
        self._answer: Diagnosis | None = None
        self._answer_number: int | None = None
        self.last_heard: list[Peer] = []
        """These outlast the store."""

    @property
    def peers(self) -> list[Peer]:
        """Nobody beats here outside a stall, so a node that has fallen silent is only unseen."""
        return [peer for peer in self._tracker.peers if peer.lives or peer.beat.ended]

    @property
    def answer(self) -> Diagnosis | None:
        """That of the node of rank 0, for as long as its stall lasts."""
        return self._answer if any(peer.beat.capture for peer in self.peers) else None

    def listen(self) -> bool:
        """Returns whether another node has made progress."""
        self._tracker.poll()
        self.last_heard = self.peers or self.last_heard
        if self.follows and (leader := next(iter(self.peers), None)) and leader.beat.answer != self._answer_number:
            is_of_this_stall, self._answer_number = self._answer_number is not None, leader.beat.answer
            self._answer = self._read_answer(leader) if is_of_this_stall else None
        return self._tracker.mover is not None

    def publish(self, evidence: Evidence, header: bytes, number: int) -> None:
        from whyhang.cluster.trimming import smaller_versions

        versions = itertools.chain([replace(evidence, paces=())], smaller_versions(evidence))
        data = next((data for data in map(pack, versions) if len(data) <= self._room), b"")
        with contextlib.suppress(OSError):
            self.client.set(f"capture/{self._node}", header + data)
            self.heartbeat_writer.set(capture=number)

    def announce(self, evidence: Evidence, diagnosis: Diagnosis, number: int) -> None:
        heard = format_ranks(process.rank for process in evidence.processes if process.rank is not None)
        brief = replace(diagnosis, findings=diagnosis.findings[:1], parties=(), gaps=diagnosis.gaps[:3], notes=())
        if len(data := zlib.compress(msgspec.json.encode(_Answer(heard, brief)))) <= MAX_VALUE_BYTES:
            with contextlib.suppress(OSError):
                self.client.set("answer", data)
                self.heartbeat_writer.set(answer=number)

    def _read_answer(self, leader: Peer) -> Diagnosis | None:
        with contextlib.suppress(OSError, InputError, msgspec.MsgspecError, ValueError, RecursionError):
            plain = inflate(self.client.get(["answer"])[0], "the answer", _MAX_UNPACKED)
            answer, own = msgspec.json.decode(plain, type=_Answer), self.heartbeat_writer.beat.node_ranks.members
            if answer.diagnosis.findings and set(own) <= set(parse_ranks(answer.heard)):
                note = f"This is the answer of {leader.beat.host}, which has the evidence of every node."
                return replace(answer.diagnosis, parties=(), notes=(note,))
        return None


def by_name(*groups: Sequence[Peer]) -> list[Peer]:
    """Where a node is heard in two places, the first counts."""
    return list({peer.name: peer for group in groups[::-1] for peer in group}.values())
