"""Each socket's other end and byte count, from the kernel's sock_diag: /proc/PID/io does not count `recv`."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _DONE_OR_ERROR = 4, 20, 0x301, (2, 3)
_INET_INFO, _UNIX_PEER, _UNIX_QUEUED, _SHOW_PEER_AND_QUEUED = 2, 2, 3, 4 | 8
_NOT_ACCEPTED = "socket:[0]"
_BYTES_ACKED_AT = 120


class Socket(NamedTuple):
    peer: str | None = None
    address: str | None = None
    moved: int = 0


def read_sockets() -> dict[str, Socket]:
    """By `socket:[inode]`, for our own network namespace. Until a connection is accepted, its peer is the listener."""
    found: dict[str, Socket] = {}
    with contextlib.suppress(OSError, struct.error):
        found.update(_tcp())
    with contextlib.suppress(OSError, struct.error):
        found.update(_unix())
    return found


def _unix() -> dict[str, Socket]:
    found, queued = {}, {}
    for message in _ask(struct.pack("BBHIIIII", socket.AF_UNIX, 0, 0, 0xFFFFFFFF, 0, _SHOW_PEER_AND_QUEUED, 0, 0)):
        attributes, (inode,) = _attributes(message[16:]), struct.unpack_from("I", message, 4)
        found[inode] = struct.unpack_from("I", attributes.get(_UNIX_PEER, bytes(4)))[0]
        queued.update({client: inode for (client,) in struct.iter_unpack("I", attributes.get(_UNIX_QUEUED, b""))})
    return {
        f"socket:[{inode}]": Socket(f"socket:[{peer}]" if peer else None) for inode, peer in (found | queued).items()
    }


def _tcp() -> dict[str, Socket]:
    ends: dict[tuple[str, str], tuple[str, int]] = {}
    for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = struct.pack("BBBBI48x", family, socket.IPPROTO_TCP, 1 << (_INET_INFO - 1), 0, 0xFFFFFFFF & ~(1 << 6))
        for message in _ask(request):
            ports = struct.unpack_from(">HH", message, 4)
            hosts = (socket.inet_ntop(family, message[at : at + size]).removeprefix("::ffff:") for at in (8, 24))
            here, there = (f"{host}:{port}" for host, port in zip(hosts, ports, strict=True))
            unread, _, _, inode = struct.unpack_from("IIII", message, 56)
            info = _attributes(message[72:]).get(_INET_INFO, b"").ljust(_BYTES_ACKED_AT + 16, b"\0")
            ends[here, there] = f"socket:[{inode}]", sum(struct.unpack_from("QQ", info, _BYTES_ACKED_AT)) - unread
    listeners = {here.rpartition(":")[2]: name for (here, there), (name, _) in ends.items() if there.endswith(":0")}
    found = {}
    for (here, there), (name, moved) in ends.items():
        peer = ends[there, here][0] if (there, here) in ends else None
        found[name] = Socket(listeners.get(there.rpartition(":")[2]) if peer == _NOT_ACCEPTED else peer, there, moved)
    return found


def _ask(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(struct.pack("IHHII", 16 + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            at = 0
            while at < len(data):
                length, kind = struct.unpack_from("IH", data, at)
                if kind in _DONE_OR_ERROR or length < 16:
                    return
                yield data[at + 16 : at + length]
                at += (length + 3) & ~3


def _attributes(data: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at + 4 <= len(data):
        length, kind = struct.unpack_from("HH", data, at)
        found[kind] = data[at + 4 : at + length]
        at += max((length + 3) & ~3, 4)
    return found
