"""The edges of a wait on a socket: to the process at its other end, and on to the handler that is busy there."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge import waits
from whyhang.knowledge.programs import is_a_helper
from whyhang.knowledge.python_frames import is_zeromq_thread
from whyhang.knowledge.stacks import handles_a_request
from whyhang.model import Kind, Process


def link_socket(around: Surroundings, node: Node) -> bool:
    """Link a wait on a socket to its servers.

    The edges are never complete: a connection can break, and which handler has it is not seen.
    """
    link_to_anything(around, node)
    if node.wait.type is waits.ACCEPT or (node.thread and is_zeromq_thread(node.thread)):
        return False
    servers = [process for process in around.other_ends(node, _sockets(around, node)) if not is_a_helper(process)]
    node.targets.extend(around.process_nodes(servers))
    node.leads = [handler for server in servers for handler in _handlers(around, node, server)]
    if not node.leads:
        node.leads = around.process_nodes(server for server in servers if _works_for_the_rank(around, node, server))
    return False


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
    if called or server is client.process or server.rank is not None:
        return called
    busy = [part for part in around.in_own_code(server) if part.kind is not Kind.SOCKET and not _listens(part)]
    return [part for part in busy if part.kind is not Kind.POLL] or busy


def _works_for_the_rank(around: Surroundings, client: Node, server: Process) -> bool:
    """Whether a server is another process of the client's rank, and does more in the user's code than listen."""
    if server is client.process or around.job.rank_of(server) != client.rank:
        return False
    return any(thread.frame and not _listens(thread) for thread in around.threads(server))


def _listens(node: Node) -> bool:
    return node.wait.type is waits.ACCEPT or node.kind is Kind.EVENT_LOOP
