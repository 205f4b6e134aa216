"""Asks NCCL's RAS service. A query can crash a job, so ask only about one that uses NCCL and is already hung."""

import contextlib
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from whyhang.model import Event, Gap
from whyhang.model.text import as_text
from whyhang.readers.ras import read_report

WHAT = "NCCL's RAS report"
DEFAULT_PORT = 28028
MAX_REPORT_BYTES = 32 << 20
_HANDSHAKE_S = 1.0
_LISTENING = "0A"


def ask_ras(pids: Collection[int], deadline_s: float) -> tuple[tuple[Event, ...], tuple[Gap, ...]]:
    """Connects only to a port of this machine on which `pids`, and no other process, listen."""
    end = time.monotonic() + deadline_s
    ports = set(map(_port, pids))
    ours = {name for pid in pids for name in _open_files(pid)}
    found = [(host, port, name in ours) for host, port, name in listeners() if port in ports]
    shared = {port for _, port, own in found if not own}
    owned = sorted({(host, port) for host, port, own in found if own})
    if not owned:
        return (), (Gap(WHAT, "no process of the job listens for it", "It needs NCCL 2.24 or later."),)
    address = next((address for address in owned if address[1] not in shared), None)
    if address is None:
        why = f"another job listens on port {owned[0][1]} too, and might be the one to answer"
        return (), (Gap(WHAT, why, "Give each job a port of its own with NCCL_RAS_ADDR=localhost:PORT."),)
    try:
        report = _query(address, end)
    except TimeoutError:
        return (), (Gap(WHAT, f"no answer within {deadline_s:.3g} s"),)
    except OSError as error:
        return (), (Gap(WHAT, error.strerror or str(error)),)
    events = read_report(report)
    return events, () if events else (Gap(WHAT, "the answer names no communicator"),)


def _port(pid: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if variable.startswith(b"NCCL_RAS_ADDR="):
                return int(variable.rpartition(b":")[2])
    return DEFAULT_PORT


def _open_files(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                yield os.readlink(descriptor)


def listeners() -> Iterator[tuple[str, int, str]]:
    """Of our own network namespace: the address to connect to, the port, and the socket's name."""
    for table, loopback in (("tcp", "127.0.0.1"), ("tcp6", "::1")):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[3] == _LISTENING:
                    host, port = fields[1].split(":")
                    words = struct.unpack(f">{len(host) // 8}I", bytes.fromhex(host))
                    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                    yield loopback if address.is_unspecified else str(address), int(port, 16), f"socket:[{fields[9]}]"


def _query(address: tuple[str, int], end: float) -> str:
    while True:
        with contextlib.ExitStack() as cleanup:
            soon = min(time.monotonic() + _HANDSHAKE_S, end)
            try:
                server = cleanup.enter_context(socket.create_connection(address, time_left(soon)))
                greeting = _exchange(server, "CLIENT PROTOCOL 2", soon)
            except TimeoutError:
                time_left(end)
                continue  # The ranks share the port, and a suspended one may have been given the connection.
            if not greeting.startswith("SERVER PROTOCOL"):
                raise OSError(f"port {address[1]} does not speak its protocol")
            # It waits this long for ranks that do not answer, and then names them.
            _exchange(server, f"TIMEOUT {max(int(min(time_left(end) / 2, 5)), 1)}", end)
            _exchange(server, "SET FORMAT json", end)  # Refused before NCCL 2.28.7, which then answers in text.
            return _exchange(server, "VERBOSE STATUS", end, one_line=False)


def _exchange(server: socket.socket, command: str, end: float, one_line: bool = True) -> str:
    server.sendall(f"{command}\n".encode())
    reply = bytearray()
    while not (one_line and reply.endswith(b"\n")):
        if len(reply) > MAX_REPORT_BYTES:
            raise OSError(f"the answer is longer than {MAX_REPORT_BYTES >> 20} MiB")
        server.settimeout(time_left(end))
        if not (chunk := server.recv(1 << 16)):
            break
        reply += chunk
    return as_text(reply)


def time_left(end: float) -> float:
    if (left := end - time.monotonic()) <= 0:
        raise TimeoutError
    return left
