"""Each socket's other end and byte count, from the kernel's sock_diag: /proc/PID/io does not count `recv`.

The constants and structures are those of netlink(7) and sock_diag(7).
"""

import socket
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from whyhang.model.debugging import suppressed

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 0x1
_NLM_F_DUMP = 0x300
_NLMSG_ERROR = 2
_NLMSG_DONE = 3
_INET_DIAG_INFO = 2
_UNIX_DIAG_PEER = 2
_UNIX_DIAG_ICONS = 3
"""The attribute that lists a listener's connections that it has not accepted."""
_UDIAG_SHOW_PEER = 4
_UDIAG_SHOW_ICONS = 8
_ALL_STATES = 0xFFFFFFFF
_TCP_TIME_WAIT = 6
_TCP_LISTEN = 10
"""A Unix socket's states have the same numbers."""

# The structures, each with only the fields that we set or read.
_NLMSGHDR = struct.Struct("IHH8x")  # Length, type and flags.
_RTATTR = struct.Struct("HH")  # Length and type.
_UNIX_DIAG_REQ = struct.Struct("B3xI4xI8x")  # Address family, states, and the attributes to show.
_UNIX_DIAG_MSG = struct.Struct("2xBxI8x")  # State and inode.
_INET_DIAG_REQ = struct.Struct("BBBxI48x")  # Address family, protocol, the attributes to show, and states.
_INET_DIAG_SOCKID = struct.Struct(">4xHH16s16s")  # The start of `inet_diag_msg`: both ports, then both hosts.
_INET_DIAG_MSG = struct.Struct("56xI8xI")  # Unread bytes and inode.
# Milliseconds since data was last sent and last received, then bytes acknowledged and bytes received.
_TCP_INFO = struct.Struct("44xI4xI64xQQ")

_NOT_ACCEPTED = "socket:[0]"
"""A connection has no inode until it is accepted."""
_DEADLINE_S = 1
_BUFFER_BYTES = 1 << 16


class Socket(NamedTuple):
    peer: str | None = None
    """The other end's `socket:[inode]`, if it is on this host."""
    address: str | None = None
    """The other end's `host:port`, for TCP."""
    moved: int = 0
    """The bytes that it has sent and that its owner has read, for TCP."""
    role: Literal["listens", "accepted"] | None = None
    unanswered_s: float | None = None
    quiet_s: float | None = None
    port: int | None = None


class _TcpEnd(NamedTuple):
    name: str
    local: str
    remote: str
    moved: int
    unanswered_s: float | None
    quiet_s: float


def read_sockets() -> dict[str, Socket]:
    """Return the sockets of our own network namespace, by `socket:[inode]`.

    Until a connection is accepted, its peer is the listener.
    """
    found: dict[str, Socket] = {}
    with suppressed(OSError, struct.error):
        found.update(_tcp_sockets())
    with suppressed(OSError, struct.error):
        found.update(_unix_sockets())
    return found


def _name(inode: int) -> str:
    return f"socket:[{inode}]"


def _unix_sockets() -> dict[str, Socket]:
    peers = {}
    listeners = {}
    listening = set()
    for message in _ask(_UNIX_DIAG_REQ.pack(socket.AF_UNIX, _ALL_STATES, _UDIAG_SHOW_PEER | _UDIAG_SHOW_ICONS)):
        state, inode = _UNIX_DIAG_MSG.unpack_from(message)
        if state == _TCP_LISTEN:
            listening.add(inode)
        attributes = _attributes(message[_UNIX_DIAG_MSG.size :])
        (peers[inode],) = struct.unpack_from("I", attributes.get(_UNIX_DIAG_PEER, bytes(4)))
        for (client,) in struct.iter_unpack("I", attributes.get(_UNIX_DIAG_ICONS, b"")):
            listeners[client] = inode
    peers.update(listeners)
    found = {}
    for inode, peer in peers.items():
        found[_name(inode)] = Socket(peer=_name(peer) if peer else None, role="listens" if inode in listening else None)
    return found


def _tcp_sockets() -> dict[str, Socket]:
    every_end: list[_TcpEnd] = []
    for address_family in (socket.AF_INET, socket.AF_INET6):
        every_end.extend(_tcp_ends(address_family))
    ends = {(end.local, end.remote): end for end in every_end}  # With SO_REUSEPORT, listeners share an address.
    listeners = {_port(end.local): end.name for end in ends.values() if _port(end.remote) == "0"}
    found = {}
    for end in every_end:
        other_end = ends.get((end.remote, end.local))
        peer = other_end.name if other_end else None
        if peer == _NOT_ACCEPTED:
            peer = listeners.get(_port(end.remote))
        one = Socket(peer=peer, address=end.remote, moved=end.moved)
        port = int(_port(end.local))
        if _port(end.remote) == "0":
            one = one._replace(role="listens", port=port)
        elif _port(end.local) in listeners:
            one = one._replace(role="accepted", unanswered_s=end.unanswered_s, quiet_s=end.quiet_s, port=port)
        found[end.name] = one
    return found


def _tcp_ends(address_family: int) -> Iterator[_TcpEnd]:
    show_info = 1 << (_INET_DIAG_INFO - 1)
    states = _ALL_STATES & ~(1 << _TCP_TIME_WAIT)
    for message in _ask(_INET_DIAG_REQ.pack(address_family, socket.IPPROTO_TCP, show_info, states)):
        local_port, remote_port, local_host, remote_host = _INET_DIAG_SOCKID.unpack_from(message)
        unread, inode = _INET_DIAG_MSG.unpack_from(message)
        info = _attributes(message[_INET_DIAG_MSG.size :]).get(_INET_DIAG_INFO, b"")
        sent_ago_ms, received_ago_ms, acknowledged, received = _TCP_INFO.unpack_from(info.ljust(_TCP_INFO.size, b"\0"))
        is_unanswered = received > 0 and (received_ago_ms < sent_ago_ms or not acknowledged)
        yield _TcpEnd(
            name=_name(inode),
            local=_address(address_family, local_host, local_port),
            remote=_address(address_family, remote_host, remote_port),
            moved=acknowledged + received - unread,
            unanswered_s=received_ago_ms / 1000 if is_unanswered else None,
            quiet_s=min(sent_ago_ms, received_ago_ms) / 1000,
        )


def _address(address_family: int, host: bytes, port: int) -> str:
    if address_family == socket.AF_INET:
        host = host[:4]
    text = socket.inet_ntop(address_family, host).removeprefix("::ffff:")
    return f"{text}:{port}"


def _port(address: str) -> str:
    return address.rpartition(":")[2]


def _ask(request: bytes) -> Iterator[bytes]:
    """Send a request to the kernel, and yield the body of each message of its answer."""
    header = _NLMSGHDR.pack(_NLMSGHDR.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST | _NLM_F_DUMP)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_DEADLINE_S)
        kernel.send(header + request)
        while data := kernel.recv(_BUFFER_BYTES):
            offset = 0
            while offset < len(data):
                length, kind, _ = _NLMSGHDR.unpack_from(data, offset)
                if kind in (_NLMSG_DONE, _NLMSG_ERROR) or length < _NLMSGHDR.size:
                    return
                yield data[offset + _NLMSGHDR.size : offset + length]
                offset += _aligned(length)


def _attributes(data: bytes) -> dict[int, bytes]:
    """Return the attributes that follow a message, by their type."""
    found = {}
    offset = 0
    while offset + _RTATTR.size <= len(data):
        length, kind = _RTATTR.unpack_from(data, offset)
        found[kind] = data[offset + _RTATTR.size : offset + length]
        offset += max(_aligned(length), _RTATTR.size)
    return found


def _aligned(length: int) -> int:
    """Round up to a multiple of four bytes."""
    return (length + 3) & ~3
