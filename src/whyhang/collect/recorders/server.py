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
from whyhang.collect.ras import listeners, time_left
from whyhang.collect.recorders.dump_file import dump_through_file
from whyhang.collect.recorders.rank import GLOO, OLD_NCCL, NoDump, Rank
from whyhang.collect.syscalls import read_syscall
from whyhang.readers.dump_bytes import Dump, load_dump

_THREAD = "pt_workerserver"
_MAX_ANSWER_BYTES = 256 << 20
_OLD_NCCL_HANDLER = "dump_nccl_trace_pickle"
_FILE_HANDLER = "fr_dump_file"
"""Writes every entry, without frames."""
_UNFINISHED_HANDLER = "fr_trace_json"
"""Answers with the unfinished entries only, without frames."""
_RETRY_S = 0.1


def has_server(rank: Rank) -> bool:
    return any(thread.name == _THREAD for thread in rank.threads.values())


def dump_through_server(rank: Rank, end: float) -> dict[str, Dump]:
    """A dump for each backend that the server has one of."""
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
    def __init__(self, rank: Rank, end: float) -> None:
        self._rank = rank
        self._end = end
        self._address = _address_of(rank)

    def dump(self, handler: str) -> Dump | None:
        answer = self.ask("POST", handler)
        return load_dump(answer, "the server's answer") if answer else None

    def dump_to_file(self, backend: str) -> Dump | None:
        def request() -> bool:
            while (answer := self.ask("POST", f"{_FILE_HANDLER}?backend={backend}")) and b"in progress" in answer:
                time.sleep(_RETRY_S)
            return answer is not None  # It refuses for a backend that no group has used.

        return dump_through_file(self._rank, request, self._end)

    def ask(self, method: str, handler: str) -> bytes | None:
        """None if it refuses."""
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
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
            if struct.unpack("3i", credentials)[0] != self._rank.pid:
                raise NoDump("another process has taken over the socket of its debug server")
            on_failure.pop_all()
            return connection


def _address_of(rank: Rank) -> str | tuple[str, int]:
    """The path of a Unix socket, or an address of this machine on which nothing else listens."""
    name = _accepting_socket(rank)
    for row in procfs.read(f"/proc/{rank.pid}/net/unix").splitlines():
        fields = row.split(maxsplit=7)
        if len(fields) == 8 and f"socket:[{fields[6]}]" == name:
            is_shared = procfs.link(f"/proc/{rank.pid}/ns/mnt") == procfs.link("/proc/self/ns/mnt")
            # A socket's path has room for 107 bytes, so the longer way is taken only where it is needed.
            return fields[7] if is_shared and fields[7].startswith("/") else str(rank.path(fields[7]))
    listening = list(listeners())
    for host, port, listener in listening:
        if listener == name:
            if sum(other == port for _, other, _ in listening) > 1:
                raise NoDump(f"several processes listen on port {port}, and any of them might answer")
            return host, port
    raise NoDump("its debug server is in another network namespace")


def _accepting_socket(rank: Rank) -> str:
    files = procfs.descriptors(rank.pid)
    for tid, thread in rank.threads.items():
        call = read_syscall(rank.pid, tid, thread.state, files) if thread.name == _THREAD else None
        if call and call.kind == "accept" and call.files:
            return call.files[0]
    raise NoDump("which of its sockets is the debug server's cannot be seen")
