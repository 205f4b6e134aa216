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
"""How long one call may take."""
MAX_VALUE_BYTES = 1 << 18
"""The largest value that is read. Anyone who can reach the store may have written it."""

# The numbers of the queries.
_VALIDATE = b"\x00"
_SET = b"\x01"
_COMPARE_SET = b"\x02"
_APPEND = b"\x09"
_PING = b"\x0d"

_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_NONCE_BYTES = 4
_ABSENT = b"?"
"""What a comparison expects, and what it gets back for a key that is not there."""
_BATCH = 64
"""How many queries go in one write. Without libuv the server reads nothing while it writes, so they must fit."""
_DEADLINES_TO_CONNECT = 3
"""The server looks up the name of each new client (torch 2.13), and a lost DNS query costs it 5 s."""
_SHORTEST_TIMEOUT_S = 0.001
"""A socket's time-out once the deadline has passed. With zero it would be non-blocking instead."""


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


def _key(name: str) -> bytes:
    return _sized(f"{PREFIX}{name}".encode())


class StoreClient:
    """One connection to a store. Each call ends within the deadline or raises OSError, and after one has, all do."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._deadline = 0.0
        self.failure: str | None = None
        self.moved_bytes = 0
        self.queries = 0

    def set(self, name: str, value: bytes) -> None:
        with self._connected():
            self._send(_SET + _key(name) + _sized(value))

    def append(self, name: str, value: bytes) -> None:
        with self._connected():
            self._send(_APPEND + _key(name) + _sized(value))

    def get(self, names: Sequence[str]) -> list[bytes]:
        """Return the values of these keys, empty for one that is not there.

        GET would end the connection then. A comparison that fails does not, and returns the value too.
        """
        values = []
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            queries = [_COMPARE_SET + _key(name) + _sized(_ABSENT) + _sized(_ABSENT) for name in batch]
            with self._connected():
                self._send(*queries)
                for _ in batch:
                    (size,) = _SIZE.unpack(self._receive(_SIZE.size))
                    value = self._receive(size)
                    values.append(b"" if value == _ABSENT else value)
        return values

    def get_one(self, name: str) -> bytes:
        return self.get([name])[0]

    def close(self) -> None:
        self.failure = self.failure or "the connection is closed"
        if self._socket:
            self._socket.close()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """Give one thread the connection, with a new deadline. Any error closes it for good."""
        with self._lock:
            if self.failure:
                raise OSError(0, self.failure)
            try:
                if self._socket is None:
                    self._connect()
                self._deadline = time.monotonic() + DEADLINE_S
                yield
            except OSError as error:
                self.failure = error.strerror or "it does not answer"
                self.close()
                raise OSError(0, self.failure) from None

    def _connect(self) -> None:
        self._deadline = time.monotonic() + _DEADLINES_TO_CONNECT * DEADLINE_S
        self._socket = socket.create_connection(self._address, DEADLINE_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        nonce = os.urandom(_NONCE_BYTES)
        self._send(_VALIDATE + _MAGIC, _PING + nonce)
        if self._receive(_NONCE_BYTES) != nonce:
            raise OSError(0, "it speaks another protocol")

    def _socket_with_deadline(self) -> socket.socket:
        assert self._socket
        self._socket.settimeout(max(self._deadline - time.monotonic(), _SHORTEST_TIMEOUT_S))
        return self._socket

    def _send(self, *queries: bytes) -> None:
        data = b"".join(queries)
        self.queries += len(queries)
        self.moved_bytes += len(data)
        self._socket_with_deadline().sendall(data)

    def _receive(self, size: int) -> bytes:
        if size > MAX_VALUE_BYTES:
            raise OSError(0, "it holds a value that is too large")
        data = bytearray()
        while len(data) < size:
            part = self._socket_with_deadline().recv(size - len(data))
            if not part:
                raise OSError(0, "it has gone")
            data += part
        self.moved_bytes += size
        return bytes(data)
