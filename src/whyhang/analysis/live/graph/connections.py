"""The connections of a server's clients, and what they show of the requests on them."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge.server_frames import has_grpc_threads
from whyhang.knowledge.stacks import is_launcher
from whyhang.model import OpenFile, Process

_UNANSWERED_S = 1.0
"""A request that is younger than this is no sign of anything."""


def listeners_of(process: Process | None) -> set[str]:
    return {file.name for file in (process.files if process else ()) if file.role == "listens"}


def listeners_watched_by(node: Node) -> set[str]:
    call = node.thread.syscall if node.thread else None
    return listeners_of(node.process).intersection(call.files if call else ())


def has_peers(process: Process) -> bool:
    """Whether a process is a member of a process group."""
    return process.rank is not None or process.communicates


def leads_to_a_peer(around: Surroundings, process: Process, file: OpenFile) -> bool:
    """Whether a connection is one of a rank's to another rank or to their launcher, as gloo's and the store's are."""
    if not any(map(has_peers, around.job.ancestry(process))):
        return False
    others = [other for other, _ in around.holders_of(process.host, file.peer or "")]
    return any(has_peers(other) or (other.main_thread and is_launcher(other.main_thread.stack)) for other in others)


def clients_of(around: Surroundings, process: Process) -> list[OpenFile]:
    """Return the TCP connections that a process's servers have accepted. A rank has accepted its peers' too."""
    accepted = [file for file in process.files if file.quiet_s is not None]
    watched = {name for thread in around.threads(process) if thread.stack for name in listeners_watched_by(thread)}
    if watched and not has_grpc_threads(process):
        ports = {file.port for file in process.files if file.name in watched}
        return [file for file in accepted if file.port in ports]
    return [file for file in accepted if not leads_to_a_peer(around, process, file)]


def has_an_unanswered_client(around: Surroundings, process: Process) -> bool:
    return any((file.unanswered_s or 0) >= _UNANSWERED_S for file in clients_of(around, process))


def listens_on_a_unix_socket(process: Process) -> bool:
    return any(file.role == "listens" and file.address is None for file in process.files)


def longest_wait_s(around: Surroundings, process: Process, handlers: int) -> float | None:
    """Return the longest that a client of so many handlers can have waited. None if one of them has no connection.

    With gRPC one connection carries many requests, so any traffic has to count for all.
    """
    clients = clients_of(around, process)
    quiet_s = sorted(file.quiet_s or 0 for file in clients)
    if has_grpc_threads(process):
        return min(quiet_s, default=None)
    if len(quiet_s) < handlers:
        return None
    return max(quiet_s[handlers - 1], *(file.unanswered_s or 0 for file in clients))
