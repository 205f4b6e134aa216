"""A client of torch's TCPStore. Importing torch for its own would cost a node hundreds of MB in every stall.

The protocol is that of TCPStoreBackend.hpp, and is tested on torch 2.5 to 2.14, with and without libuv. Before 2.5
there is no PING to check the other end by, and the queries have had other numbers.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence

FROM_TORCH = (2, 5)
PREFIX = "/whyhang/1/"
DEADLINE_S = 5.0
MAX_VALUE_BYTES = 1 << 18
_VALIDATE, _SET, _COMPARE_SET, _APPEND, _PING = b"\x00", b"\x01", b"\x02", b"\x09", b"\x0d"
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_ABSENT = b"?"
_BATCH = 64
"""Queries in one write. Without libuv the server reads nothing while it writes, so they must fit in the buffers."""


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


def _key(name: str) -> bytes:
    return _sized(f"{PREFIX}{name}".encode())


class StoreClient:
    """Every call ends within the deadline, or raises OSError. After one has, all do: it never connects twice."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._address, self._lock = address, threading.Lock()
        self._socket: socket.socket | None = None
        self._until = 0.0
        self.failure: str | None = None
        self.moved_bytes = self.queries = 0

    def set(self, name: str, value: bytes) -> None:
        with self._turn():
            self._send(_SET + _key(name) + _sized(value))

    def append(self, name: str, value: bytes) -> None:
        with self._turn():
            self._send(_APPEND + _key(name) + _sized(value))

    def get(self, names: Sequence[str]) -> list[bytes]:
        """Empty for a key that is not there. GET would end the connection then; a comparison that fails does not."""
        values = []
        for start in range(0, len(names), _BATCH):
            with self._turn():
                batch = names[start : start + _BATCH]
                self._send(*(_COMPARE_SET + _key(name) + 2 * _sized(_ABSENT) for name in batch))
                values += [self._receive(struct.unpack("=Q", self._receive(8))[0]) for _ in batch]
        return [b"" if value == _ABSENT else value for value in values]

    def close(self) -> None:
        self.failure = self.failure or "the connection is closed"
        if self._socket:
            self._socket.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self.failure:
                raise OSError(0, self.failure)
            try:
                self._connect()
                self._until = time.monotonic() + DEADLINE_S
                yield
            except OSError as error:
                self.failure = error.strerror or "it does not answer"
                self.close()
                raise OSError(0, self.failure) from None

    def _connect(self) -> None:
        """The server looks up the name of each new client (torch 2.13), and a lost DNS query costs it 5 s."""
        if self._socket is None:
            self._until = time.monotonic() + 3 * DEADLINE_S
            self._socket, nonce = socket.create_connection(self._address, DEADLINE_S), os.urandom(4)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._send(_VALIDATE + _MAGIC, _PING + nonce)
            if self._receive(4) != nonce:
                raise OSError(0, "it speaks another protocol")

    def _ready(self) -> socket.socket:
        assert self._socket
        self._socket.settimeout(max(self._until - time.monotonic(), 0.001))
        return self._socket

    def _send(self, *queries: bytes) -> None:
        self.queries, self.moved_bytes = self.queries + len(queries), self.moved_bytes + sum(map(len, queries))
        self._ready().sendall(b"".join(queries))

    def _receive(self, size: int) -> bytes:
        if size > MAX_VALUE_BYTES:
            raise OSError(0, "it holds a value that is too large")
        data = bytearray()
        while len(data) < size:
            if not (part := self._ready().recv(size - len(data))):
                raise OSError(0, "it has gone")
            data += part
        self.moved_bytes += size
        return bytes(data)
