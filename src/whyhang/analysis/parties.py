"""The wait graph, folded for a picture: nodes in the same state become one party."""

from collections.abc import Hashable

from whyhang.analysis.causes import words
from whyhang.analysis.graph import Graph
from whyhang.analysis.nodes import Node
from whyhang.model.diagnosis import Party
from whyhang.model.ranks import name_ranks

_STATES = {
    "running": "computing", "exited": "exited", "stopped": "stopped", "silent": "node fell silent",
    "unseen": "not seen", "unknown": "not in a collective",
}  # fmt: skip
_MAX_PARTIES = 24


def doing(node: Node) -> str:
    if node.position:
        return f"in {words.describe_call(node.position.call)}"
    return _STATES.get(node.kind) or f"waits for {node.what}"


def fold(graph: Graph) -> tuple[Party, ...]:
    bottom = {node for found in graph.bottoms for node in found.nodes}
    followed = graph.reachable(graph.roots, lambda node: node.leads)
    alike: dict[Hashable, list[Node]] = {}
    for node in followed:
        if node.kind not in ("operation", "process"):
            state = node.position.call.op if node.position else node.kind
            alike.setdefault((node not in bottom, state, words.place_of(words.stack_of(node))), []).append(node)
    groups = sorted(alike.values(), key=lambda nodes: (nodes[0] not in bottom, -len(nodes)))[:_MAX_PARTIES]
    places = {node: place for place, nodes in enumerate(groups) for node in nodes}
    parties = []
    for nodes in groups:
        steps = dict.fromkeys(lead for node in nodes for lead in node.leads)
        leads = {below for step in steps for below in (step.leads if step.kind in ("operation", "process") else [step])}
        first, ranks = nodes[0], words.ranks_of(nodes)
        is_rank = first.rank is not None and words.who(first) == name_ranks([first.rank])
        label = (
            name_ranks(ranks) if is_rank else words.who(first) + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
        )
        waits_for = tuple(sorted({places[lead] for lead in leads if lead in places}))
        at = words.place_of(words.stack_of(first))
        parties.append(Party(label, doing(first), ranks if is_rank else (), at, first in bottom, waits_for))
    return tuple(parties)
