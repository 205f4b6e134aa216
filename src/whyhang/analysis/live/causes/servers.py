"""Root causes that a client comes to through a server of the job. The server's rank is at fault, and no client is."""

from collections.abc import Hashable, Sequence

from whyhang.analysis.live.causes.candidates import MAX_GROUPS, Candidate, held_up
from whyhang.analysis.live.causes.threads import explain_threads
from whyhang.analysis.live.graph import Graph, Node, RootCause
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.states import ranks_of
from whyhang.model import Fact, Kind

_MAX_SERVERS = 2
"""How many of the servers that a client is connected to are described."""


def is_served(root_cause: RootCause) -> bool:
    """Whether a client waits on the way to a root cause, or in it."""
    return any(node.is_a_client for node in (*root_cause.path, *root_cause.nodes))


def explain_servers(graph: Graph, root_cause: RootCause, alike: Sequence[RootCause], working: bool) -> Candidate:
    """Return the candidate for a root cause that `is_served`. `alike` has all that the finding stands for."""
    candidate = explain_threads(graph, root_cause, working)
    suspects = tuple(sorted({rank for member in alike for rank in _at_fault(member)}))
    summary, *details = (fact for fact in candidate.facts if fact.kind != "held_up")
    facts = [summary]
    last = root_cause.nodes[0]
    if last.is_a_client and not last.leads and not working:
        facts += _without_a_handler(last)
        candidate = candidate._replace(basis="inferred")
        if last.kind is Kind.SOCKET:  # The remedy of the wait itself is to see whether the other end is alive.
            details = [fact for fact in details if fact.kind != "remedy"]
    return candidate._replace(
        facts=[*facts, *held_up(root_cause, suspects), *details],
        suspects=suspects,
        involved=(*candidate.involved, *ranks_of(root_cause.path)),
        rule="owns_the_server",
    )


def with_other_clients(graph: Graph, alike: Sequence[RootCause], candidate: Candidate) -> Candidate:
    """Add the ranks that wait for these root causes through a server, and that the candidate does not describe."""
    if not any(node.servers or node.kind is Kind.RPC for node in graph.involved):
        return candidate
    clients = _other_clients(graph, alike)
    return candidate._replace(
        facts=[*candidate.facts, *_each_place(clients)],
        involved=(*candidate.involved, *ranks_of(clients)),
    )


def _at_fault(root_cause: RootCause) -> tuple[int, ...]:
    """Return the ranks of the threads that are no clients, or else of the handlers that those wait for."""
    threads = root_cause.threads or root_cause.nodes
    if blocked := [node for node in threads if not node.is_a_client]:
        return ranks_of(blocked)
    if handlers := [lead for node in threads for lead in node.leads]:
        return ranks_of(handlers)
    client = threads[0]
    if client.kind is Kind.EVENT_LOOP:  # Nothing shows that its tasks wait for a server at all.
        return ()
    # A server that is seen to be idle may as well have been asked wrongly, so it counts only if it is the client's own.
    return ranks_of(server for server in client.servers if not _is_seen_idle(server) or server.rank == client.rank)


def _is_seen_idle(server: Node) -> bool:
    return not _hides_its_tasks(server) and any(thread.stack for thread in server.targets)


def _hides_its_tasks(server: Node) -> bool:
    has_a_loop = any(thread.kind is Kind.EVENT_LOOP for thread in server.targets)
    return has_a_loop and server.process is not None and not server.process.tasks


def _without_a_handler(client: Node) -> list[Fact]:
    """Return what is seen at the other end, where no handler is."""
    if client.kind is Kind.RPC:
        return [Fact("no_rpc_handler")]
    facts = []
    for server in client.servers[:_MAX_SERVERS]:
        if _hides_its_tasks(server):
            facts.append(Fact("server_tasks_unseen", states=[server]))
        elif client.kind is Kind.SOCKET:
            facts.append(Fact("server_idle" if _is_seen_idle(server) else "server_unread", states=[server]))
    return facts


def _other_clients(graph: Graph, alike: Sequence[RootCause]) -> list[Node]:
    """Return the first wait of each other rank that comes to these root causes without a collective."""
    ends = {node for member in alike for node in member.nodes}
    described = {*alike[0].path, *ends}
    clients = []
    for start in graph.starts:
        if start.position or start in described:
            continue
        below = reachable([start], lambda node: () if node.position else node.leads)
        if not ends.isdisjoint(below) and any(node.servers or node.kind is Kind.RPC for node in below):
            clients.append(next((node for node in below if not node.is_a_relay), start))
    return clients


def _each_place(clients: list[Node]) -> list[Fact]:
    groups: dict[Hashable, list[Node]] = {}
    for client in clients:
        groups.setdefault((client.wait.subject, client.frame), []).append(client)
    return [Fact("other_clients", states=group, stack=group[0].stack) for group in groups.values()][:MAX_GROUPS]
