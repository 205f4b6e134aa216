"""The edges of a wait on a socket: to the process at its other end, and on to the handler that is busy there."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge.programs import is_a_helper
from whyhang.knowledge.stacks import handles_a_request
from whyhang.model import Process


def socket(near: Surroundings, node: Node) -> bool:
    """It is never closed: a connection can break, and which handler has it is not seen."""
    near.anything(node)
    if node.wait.variety == "accept" or (node.thread and (node.thread.name or "").startswith("ZMQbg")):
        return False
    servers = [process for process in near.other_ends(node, _sockets(near, node)) if not is_a_helper(process)]
    node.targets += near.whole(servers)
    node.leads = [handler for server in servers for handler in _handlers(near, node, server)]
    if not node.leads:
        near_by = [p for p in servers if p is not node.process and near.job.rank_of(p) == node.rank]
        node.leads = near.whole(p for p in near_by if any(t.frame and not _listens(t) for t in near.threads(p)))
    return False


def _sockets(near: Surroundings, node: Node) -> tuple[str, ...]:
    """A task's are among those that its loop watches."""
    watcher = next(iter(near.by_ident(node, [node.thread.loop] if node.thread and node.is_a_task else ())), node)
    return watcher.thread.syscall.files if watcher.thread and watcher.thread.syscall else ()


def _handlers(near: Surroundings, client: Node, server: Process) -> list[Node]:
    """In a process that trains too, only those that a server's library has called."""
    parts = [*near.threads(server), *near.tasks(server)]
    called = [part for part in parts if part is not client and part.frame and handles_a_request(part.stack)]
    if called or server is client.process or server.rank is not None:
        return called
    busy = [part for part in near.in_own_code(server) if not _listens(part) and part.kind != "socket"]
    return [part for part in busy if part.kind != "poll"] or busy


def _listens(node: Node) -> bool:
    return node.wait.variety == "accept" or node.kind == "event_loop"
