"""The edges of a wait on a socket: to the process at its other end, and on to the handler that is busy there."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge import waits
from whyhang.knowledge.programs import is_a_helper
from whyhang.knowledge.python_frames import is_zeromq_thread
from whyhang.knowledge.server_frames import has_grpc_threads, is_a_handler, serves_grpc
from whyhang.knowledge.stacks import handles_a_request
from whyhang.model import Kind, Process, WaitFlag


def link_socket(around: Surroundings, node: Node) -> bool:
    """Link a wait on a socket to its servers.

    The edges are never complete: a connection can break, and which handler has it is not seen.
    """
    link_to_anything(around, node)
    if node.has(WaitFlag.LISTENS) or (node.thread and is_zeromq_thread(node.thread)):
        return False
    peers = [process for process in _other_ends(around, node) if not is_a_helper(process)]
    node.targets.extend(around.process_nodes(peers))
    node.leads = [handler for peer in peers for handler in _handlers(around, node, peer)]
    if not node.leads:
        node.leads = around.process_nodes(peer for peer in peers if _works_for_the_rank(around, node, peer))
    if not node.leads:
        node.leads = around.process_nodes(peer for peer in peers if peer.state == "stopped")
    node.servers = around.process_nodes(peer for peer in peers if _is_a_server(around, node, peer))
    return False


def link_to_servers(around: Surroundings, loop: Node) -> None:
    """Link an event loop whose tasks are not seen to the servers that it is connected to, and to their handlers."""
    assert loop.process
    peers = _other_ends(around, loop)
    if has_grpc_threads(loop.process):
        peers += _grpc_servers(around, loop)
    servers = [peer for peer in peers if peer.python and not is_a_helper(peer) and _is_a_server(around, loop, peer)]
    loop.servers = around.process_nodes(peer for peer in servers if peer is not loop.process)
    loop.targets.extend(loop.servers)
    threads = (thread for server in loop.servers for thread in around.threads(server.process))
    loop.leads = [thread for thread in threads if is_a_handler(thread.stack) and not _listens(thread)]


def _other_ends(around: Surroundings, node: Node) -> list[Process]:
    """Return the processes that a node may be waiting for."""
    if node.wait.type is waits.GRPC_CALL:
        return _grpc_servers(around, node)
    return around.other_ends(node, _sockets(around, node))


def _grpc_servers(around: Surroundings, node: Node) -> list[Process]:
    """Return the processes that may serve gRPC, of all that a node's process is connected to.

    gRPC's own threads have its connections, so the caller's system call does not show which is the one.
    """
    assert node.process
    connected = around.other_ends(node, [file.name for file in node.process.files])
    return [process for process in connected if _may_serve_grpc(around, process)]


def _may_serve_grpc(around: Surroundings, process: Process) -> bool:
    """Whether a process has gRPC's server on a stack, or may hide one: in unseen tasks, or as a native program."""
    if not process.python or process.state == "stopped":
        return True
    if any(serves_grpc(part.stack) for part in (*process.threads, *process.tasks)):
        return True
    has_a_loop = any(thread.kind is Kind.EVENT_LOOP for thread in around.threads(process))
    return has_a_loop and has_grpc_threads(process) and not process.tasks and process.rank is None


def _sockets(around: Surroundings, node: Node) -> tuple[str, ...]:
    """Return the sockets that a node may be waiting on. A task's are among those that its loop watches."""
    thread = node.thread
    if thread and node.is_a_task:
        loops = around.by_ident(node, [thread.loop])
        if loops:
            thread = loops[0].thread
    return thread.syscall.files if thread and thread.syscall else ()


def _handlers(around: Surroundings, client: Node, server: Process) -> list[Node]:
    """Return the threads and tasks of a server that may be handling the client's request.

    In a process that trains too, only those count that a server's library has called.
    """
    parts = [*around.threads(server), *around.tasks(server)]
    called = [part for part in parts if part is not client and part.frame and handles_a_request(part.stack)]
    called = [part for part in called if not _listens(part)]
    if called or server is client.process or server.rank is not None:
        return called
    busy = [part for part in around.in_own_code(server) if part.kind is not Kind.SOCKET and not _listens(part)]
    if any(map(_listens, parts)):
        busy = [part for part in busy if not around.only_keeps_alive(part)]
    return [part for part in busy if part.kind is not Kind.POLL] or busy


def _is_a_server(around: Surroundings, client: Node, peer: Process) -> bool:
    """Whether the process at the other end is seen to listen or to handle requests, or runs no Python."""
    parts = [part for part in (*around.threads(peer), *around.tasks(peer)) if part is not client]
    if any(is_a_handler(part.stack) for part in parts):
        return True
    if peer is client.process:
        return False
    if peer.rank is not None:  # Its event loop may be a logger's.
        return any(part.has(WaitFlag.LISTENS) for part in parts)
    return not peer.python or any(map(_listens, parts))


def _works_for_the_rank(around: Surroundings, client: Node, server: Process) -> bool:
    """Whether a server is another process of the client's rank, and does more in the user's code than listen."""
    if server is client.process or around.job.rank_of(server) != client.rank:
        return False
    threads = around.threads(server)
    if any(map(_listens, threads)):
        threads = [thread for thread in threads if not around.only_keeps_alive(thread)]
    return any(thread.frame and not _listens(thread) for thread in threads)


def _listens(node: Node) -> bool:
    return node.has(WaitFlag.LISTENS) or node.kind is Kind.EVENT_LOOP
