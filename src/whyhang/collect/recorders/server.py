"""Torch's worker server, which `torch.distributed.debug.start_debug_server` and elastic's `worker_main` start.

A rank listens on other sockets too, and a stray request to gloo's or NCCL's can end the job. So no port is ever tried:
the server's is the one on which the thread that torch names for it waits in `accept` (WorkerServer.cpp, 2.5 to 2.16).
"""

import contextlib
import http.client
import json
import socket
import struct
import time

from whyhang.collect import procfs
from whyhang.collect.deadline import time_left
from whyhang.collect.ras import listeners
from whyhang.collect.recorders.dump_file import dump_through_file
from whyhang.collect.recorders.rank import GLOO, OLD_NCCL, NoDump, Rank
from whyhang.collect.syscalls import read_syscall
from whyhang.readers.dump_bytes import Dump, load_dump

_THREAD = "pt_workerserver"
_MAX_ANSWER_BYTES = 256 << 20
_OLD_NCCL_HANDLER = "dump_nccl_trace_pickle"
_FILE_HANDLER = "fr_dump_file"
"""The handler that writes every entry to a file, without frames."""
_UNFINISHED_HANDLER = "fr_trace_json"
"""The handler that answers with the unfinished entries only, without frames."""
_RETRY_S = 0.1
_UCRED = struct.Struct("3i")
"""The pid, uid and gid of a Unix socket's peer."""
# The columns of /proc/net/unix. A socket without a name has no path.
_INODE = 6
_PATH = 7


def has_server(rank: Rank) -> bool:
    return any(thread.name == _THREAD for thread in rank.threads.values())


def dump_through_server(rank: Rank, end: float) -> dict[str, Dump]:
    """Return a dump for each backend that the server has one of."""
    server = _Server(rank, end)
    handlers = json.loads(server.ask("GET", "") or b"[]")
    dumps = {}
    for backend in rank.backends:
        dump = None
        if backend == OLD_NCCL:
            if _OLD_NCCL_HANDLER in handlers:
                dump = server.dump(_OLD_NCCL_HANDLER)
        elif _FILE_HANDLER in handlers:
            dump = server.dump_to_file(backend)
        elif backend == GLOO and _UNFINISHED_HANDLER in handlers:
            dump = server.dump(_UNFINISHED_HANDLER)
        if dump:
            dumps[backend] = dump
    return dumps


class _Server:
    """The worker server of one rank, which is asked until the time `end`."""

    def __init__(self, rank: Rank, end: float) -> None:
        self._rank = rank
        self._end = end
        self._address = _address_of(rank)

    def dump(self, handler: str) -> Dump | None:
        answer = self.ask("POST", handler)
        return load_dump(answer, "the server's answer") if answer else None

    def dump_to_file(self, backend: str) -> Dump | None:
        def request() -> bool:
            while True:
                answer = self.ask("POST", f"{_FILE_HANDLER}?backend={backend}")
                if answer is None:  # It refuses for a backend that no group has used.
                    return False
                if b"in progress" not in answer:
                    return True
                time.sleep(_RETRY_S)

        return dump_through_file(self._rank, request, self._end)

    def ask(self, method: str, handler: str) -> bytes | None:
        """Return a handler's answer, or None if the server refuses."""
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = self._connect()
            connection.request(method, f"/handler/{handler}")
            with connection.getresponse() as response:
                answer = response.read(_MAX_ANSWER_BYTES)
                return answer if response.status == http.HTTPStatus.OK else None

    def _connect(self) -> socket.socket:
        if isinstance(self._address, tuple):
            return socket.create_connection(self._address, time_left(self._end))
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(time_left(self._end))
            connection.connect(self._address)
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
            peer_pid, _, _ = _UCRED.unpack(credentials)
            if peer_pid != self._rank.pid:
                raise NoDump("another process has taken over the socket of its debug server")
            on_failure.pop_all()
            return connection


def _address_of(rank: Rank) -> str | tuple[str, int]:
    """Return the path of the server's Unix socket, or an address of this machine on which nothing else listens."""
    name = _accepting_socket(rank)
    if path := _unix_path(rank, name):
        return path
    listening = list(listeners())
    for listener in listening:
        if listener.name == name:
            if sum(other.port == listener.port for other in listening) > 1:
                raise NoDump(f"several processes listen on port {listener.port}, and any of them might answer")
            return listener.host, listener.port
    raise NoDump("its debug server is in another network namespace")


def _unix_path(rank: Rank, name: str) -> str | None:
    """Return the path by which we reach the rank's socket of this name, if it is a Unix socket."""
    for row in procfs.read(f"/proc/{rank.pid}/net/unix").splitlines():
        fields = row.split(maxsplit=_PATH)
        if len(fields) <= _PATH or f"socket:[{fields[_INODE]}]" != name:
            continue
        path = fields[_PATH]
        shares_our_mounts = procfs.link(f"/proc/{rank.pid}/ns/mnt") == procfs.link("/proc/self/ns/mnt")
        # A socket's path has room for 107 bytes, so the longer way is taken only where it is needed.
        return path if shares_our_mounts and path.startswith("/") else str(rank.path(path))
    return None


def _accepting_socket(rank: Rank) -> str:
    """Return the `socket:[inode]` on which the server's thread waits in `accept`."""
    files = procfs.descriptors(rank.pid)
    for tid, thread in rank.threads.items():
        if thread.name != _THREAD:
            continue
        call = read_syscall(rank.pid, tid, state=thread.state, files=files)
        if call and call.kind == "accept" and call.files:
            return call.files[0]
    raise NoDump("which of its sockets is the debug server's cannot be seen")
