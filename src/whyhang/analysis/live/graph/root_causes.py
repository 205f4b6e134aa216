"""What lies at the bottom of the wait graph: whatever waits for nothing that we can follow, and cycles."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

import networkx

from whyhang.analysis.live.graph.nodes import Node

_MAX_TRACED = _MAX_PATH = 32


@dataclasses.dataclass(eq=False)
class RootCause:
    """One node that waits for nothing we can follow, or a cycle."""

    nodes: list[Node]
    path: list[Node]
    """From the thread that trains for its rank, down to the first of `nodes`."""
    waiters: list[Node]
    """The threads in collectives that it holds up, and the ranks that failed for it."""
    proven: bool = False
    failure_signal: str = ""
    """The row of `knowledge/signs.py` that it is, where the wait is over."""

    @property
    def operations(self) -> list[Node]:
        return [node for node in self.nodes if node.operation]

    @property
    def threads(self) -> list[Node]:
        """Those that wait for something other than a collective, be it through another thread."""
        return [node for node in self.nodes if node.thread and node.kind != "collective" and not node.is_a_relay]


def reachable(starts: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = dict.fromkeys(starts)
    queue = collections.deque(found)
    while queue:
        for other in edges(queue.popleft()):
            if other not in found:
                found[other] = None
                queue.append(other)
    return list(found)


def root_causes_under(roots: Sequence[Node], deadlocked: Collection[Node] = ()) -> list[RootCause]:
    followed = reachable(roots, lambda node: node.leads)
    graph: networkx.DiGraph[Node] = networkx.DiGraph()
    graph.add_nodes_from(followed)
    graph.add_edges_from((node, lead) for node in followed for lead in node.leads)
    order = {node: place for place, node in enumerate(followed)}
    found = [
        sorted(component, key=order.__getitem__)
        for component in networkx.strongly_connected_components(graph)
        # Members that disagree on an operation are at the bottom, whoever else is missing from it.
        if all(lead in component for node in component for lead in node.leads)
        or any(node.operation and node.operation.rivals for node in component)
    ]
    found.sort(key=lambda nodes: order[nodes[0]])
    starts = set(roots)
    return [_trace(graph, nodes, starts, deadlocked, place < _MAX_TRACED) for place, nodes in enumerate(found)]


def _trace(
    graph: "networkx.DiGraph[Node]", nodes: list[Node], roots: set[Node], deadlocked: Collection[Node], everyone: bool
) -> RootCause:
    first = nodes[0]
    if everyone:
        above = reachable(nodes, graph.predecessors)
    else:
        above = [w for node in graph.predecessors(first) if node.operation for w in node.operation.waiters[:1]]
    path = _path_to(graph, first, roots)
    proven = all(node in deadlocked for node in path) and any(node in deadlocked for node in nodes)
    if first.kind == "exited":  # That it is gone proves nothing, unless a wait is known to need it.
        proven = proven and any(node in deadlocked for node in graph.predecessors(first))
    clashes = (node.operation for node in nodes if node.operation and node.operation.rivals)
    proven = proven or any(w in deadlocked and w in roots for clash in clashes for w in clash.waiters)
    return RootCause(nodes, path, [node for node in above if node.kind in ("collective", "victim")], proven)


def _path_to(graph: "networkx.DiGraph[Node]", last: Node, roots: set[Node]) -> list[Node]:
    """The shortest from a root, or else from as far up as one can go without crossing an operation."""
    paths = {last: [last]}
    queue = collections.deque(paths)
    while queue and (node := queue.popleft()) not in roots:
        for parent in graph.predecessors(node):
            if parent not in paths and parent.kind not in ("operation", "origin") and len(paths[node]) < _MAX_PATH:
                paths[parent] = [parent, *paths[node]]
                queue.append(parent)
    return paths[node]
