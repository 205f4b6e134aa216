"""Asking NCCL's RAS service. A query can crash a job, so ask only about one that uses NCCL and is already hung."""

import contextlib
import ipaddress
import logging
import socket
import struct
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from whyhang.collect import procfs
from whyhang.collect.deadline import time_left
from whyhang.model import Event, Gap
from whyhang.model.debugging import suppressed
from whyhang.model.text import as_text
from whyhang.readers.ras import read_report

logger = logging.getLogger(__name__)

_WHAT = "NCCL's RAS report"
DEFAULT_PORT = 28028
MAX_REPORT_BYTES = 32 << 20
_HANDSHAKE_S = 1.0
"""How long one connection gets to answer the greeting, before another is tried."""
# NCCL waits for ranks that do not answer, and then names them. It gets half of our time for that, within these bounds.
_MIN_RANK_TIMEOUT_S = 1
_MAX_RANK_TIMEOUT_S = 5
_CHUNK_BYTES = 1 << 16

# The columns of /proc/net/tcp.
_LOCAL_ADDRESS = 1
_STATE = 3
_INODE = 9
_TCP_LISTEN = "0A"


class Listener(NamedTuple):
    """A TCP socket that listens on this machine."""

    host: str
    """The address to connect to."""
    port: int
    name: str
    """The socket's `socket:[inode]`."""


def ask_ras(pids: Collection[int], deadline_s: float) -> tuple[tuple[Event, ...], tuple[Gap, ...]]:
    """Return what NCCL reports of a job, or why it reports nothing.

    This connects only to a port of this machine on which `pids`, and no other process, listen.
    """
    end = time.monotonic() + deadline_s
    listener = _choose_listener(pids)
    if isinstance(listener, Gap):
        return (), (listener,)
    try:
        report = _query(listener, end)
    except TimeoutError:
        logger.debug("RAS on port %s gave no answer in time", listener.port)
        return (), (Gap(_WHAT, f"no answer within {deadline_s:.3g} s"),)
    except OSError as error:
        logger.debug("Asking RAS on port %s failed: %r", listener.port, error)
        return (), (Gap(_WHAT, error.strerror or str(error)),)
    events = read_report(report)
    if not events:
        return (), (Gap(_WHAT, "the answer names no communicator"),)
    return events, ()


def _choose_listener(pids: Collection[int]) -> Listener | Gap:
    """Return a RAS socket of the job's on a port that no other process shares, or why there is none."""
    ports = {_ras_port(pid) for pid in pids}
    open_files = {name for pid in pids for name in procfs.descriptors(pid).values()}
    on_those_ports = [listener for listener in listeners() if listener.port in ports]
    own = sorted(listener for listener in on_those_ports if listener.name in open_files)
    shared_ports = {listener.port for listener in on_those_ports if listener.name not in open_files}
    if not own:
        return Gap(_WHAT, "no process of the job listens for it", "It needs NCCL 2.24 or later.")
    for listener in own:
        if listener.port not in shared_ports:
            return listener
    why = f"another job listens on port {own[0].port} too, and might be the one to answer"
    return Gap(_WHAT, why, "Give each job a port of its own with NCCL_RAS_ADDR=localhost:PORT.")


def _ras_port(pid: int) -> int:
    address = procfs.environment(pid).get("NCCL_RAS_ADDR")
    if address is not None:
        _, colon, port = address.rpartition(":")
        with suppressed(ValueError):
            return int(port) if colon else DEFAULT_PORT
    return DEFAULT_PORT


def listeners() -> Iterator[Listener]:
    """Yield the listening TCP sockets of our own network namespace."""
    for table, loopback in (("tcp", "127.0.0.1"), ("tcp6", "::1")):
        for row in procfs.read(f"/proc/self/net/{table}").splitlines():
            fields = row.split()
            if fields[_STATE] != _TCP_LISTEN:
                continue
            host, port = fields[_LOCAL_ADDRESS].split(":")
            address = _parse_address(host)
            yield Listener(
                host=loopback if address.is_unspecified else str(address),
                port=int(port, 16),
                name=f"socket:[{fields[_INODE]}]",
            )


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an address as procfs writes it: in hexadecimal, as 32-bit words in the machine's byte order."""
    words = [word for (word,) in struct.iter_unpack(">I", bytes.fromhex(text))]
    return ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))


def _query(listener: Listener, end: float) -> str:
    """Return the status report, as JSON or as text. Raise OSError, or TimeoutError at the time `end`."""
    address = (listener.host, listener.port)
    while True:
        with contextlib.ExitStack() as cleanup:
            handshake_end = min(time.monotonic() + _HANDSHAKE_S, end)
            try:
                server = cleanup.enter_context(socket.create_connection(address, time_left(handshake_end)))
                greeting = _exchange(server, "CLIENT PROTOCOL 2", handshake_end)
            except TimeoutError:
                if time.monotonic() >= end:
                    raise
                # The ranks share the port, and a suspended one may have been given the connection.
                logger.debug("No greeting from RAS on port %s; connecting again", listener.port)
                continue
            if not greeting.startswith("SERVER PROTOCOL"):
                raise OSError(f"port {listener.port} does not speak its protocol")
            rank_timeout_s = max(int(min(time_left(end) / 2, _MAX_RANK_TIMEOUT_S)), _MIN_RANK_TIMEOUT_S)
            _exchange(server, f"TIMEOUT {rank_timeout_s}", end)
            _exchange(server, "SET FORMAT json", end)  # Refused before NCCL 2.28.7, which then answers in text.
            return _exchange(server, "VERBOSE STATUS", end, one_line=False)


def _exchange(server: socket.socket, command: str, end: float, *, one_line: bool = True) -> str:
    """Send a command, and return the reply: one line, or all that comes until the server closes the connection."""
    server.sendall(f"{command}\n".encode())
    reply = bytearray()
    while not (one_line and reply.endswith(b"\n")):
        if len(reply) > MAX_REPORT_BYTES:
            raise OSError(f"the answer is longer than {MAX_REPORT_BYTES >> 20} MiB")
        server.settimeout(time_left(end))
        chunk = server.recv(_CHUNK_BYTES)
        if not chunk:
            break
        reply += chunk
    return as_text(reply)
