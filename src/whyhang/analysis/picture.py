"""The wait graph, folded for a picture or listed for a table."""

from collections.abc import Hashable

from whyhang.analysis.graph import Graph, Node
from whyhang.analysis.graph.bottoms import reachable
from whyhang.knowledge.stacks import place_of, stack_of
from whyhang.model import Crowd

_MAX_CROWDS = 24


def fold(graph: Graph) -> list[Crowd]:
    """Nodes in the same state become one crowd."""
    bottom = {node for found in graph.bottoms for node in found.nodes}
    followed = reachable(graph.roots, lambda node: node.leads)
    alike: dict[Hashable, list[Node]] = {}
    for node in followed:
        if node.kind not in ("operation", "process"):
            state = node.position.call.op if node.position else node.kind
            alike.setdefault((node not in bottom, state, place_of(stack_of(node))), []).append(node)
    groups = sorted(alike.values(), key=lambda nodes: (nodes[0] not in bottom, -len(nodes)))[:_MAX_CROWDS]
    places = {node: place for place, nodes in enumerate(groups) for node in nodes}
    crowds = []
    for nodes in groups:
        steps = dict.fromkeys(lead for node in nodes for lead in node.leads)
        leads = {below for step in steps for below in (step.leads if step.kind in ("operation", "process") else [step])}
        waits_for = tuple(sorted({places[lead] for lead in leads if lead in places}))
        crowds.append(Crowd(nodes, place_of(stack_of(nodes[0])), nodes[0] in bottom, waits_for))
    return crowds


def roster(graph: Graph) -> list[Crowd]:
    """Each rank, whether or not the job is stuck. A job without ranks has a row for each process that trains."""
    nodes = [graph.trainer(process) for _, process in sorted(graph.job.ranks.items())] or graph.roots
    bottom = {node for found in graph.bottoms for node in found.path}
    return [Crowd([node], place_of(node.stack), node in bottom) for node in nodes]
