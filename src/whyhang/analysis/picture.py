"""The wait graph, folded for a picture or listed for a table."""

from collections.abc import Hashable

from whyhang.analysis.live.graph import Graph, Node
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.knowledge.stacks import place_of, stack_of
from whyhang.model import Finding, State, StateGroup

_MAX_GROUPS = 24


def fold(graph: Graph) -> list[StateGroup]:
    """Nodes in the same state become one crowd."""
    root_cause = {node for found in graph.root_causes for node in found.nodes}
    followed = reachable(graph.starts, lambda node: node.leads)
    alike: dict[Hashable, list[Node]] = {}
    for node in followed:
        if node.kind not in ("operation", "process"):
            state = node.position.call.op if node.position else node.kind
            alike.setdefault((node not in root_cause, state, place_of(stack_of(node))), []).append(node)
    groups = sorted(alike.values(), key=lambda nodes: (nodes[0] not in root_cause, -len(nodes)))[:_MAX_GROUPS]
    places = {node: place for place, nodes in enumerate(groups) for node in nodes}
    state_groups = []
    for nodes in groups:
        steps = dict.fromkeys(lead for node in nodes for lead in node.leads)
        leads = {below for step in steps for below in (step.leads if step.kind in ("operation", "process") else [step])}
        waits_for = tuple(sorted({places[lead] for lead in leads if lead in places}))
        state_groups.append(StateGroup(nodes, place_of(stack_of(nodes[0])), nodes[0] in root_cause, waits_for))
    return state_groups


def aftermath(graph: Graph, finding: Finding) -> list[StateGroup]:
    """Of a job that is over, or known from its log: the ranks that waited or failed, and what they did so for."""
    above = [node for root_cause in (*graph.root_causes, *graph.origins[:1]) for node in root_cause.waiters]
    known = {node.rank: node for node in sorted(above, key=lambda node: node.position is not None)}
    waiters = [known.get(rank) or State("victim", rank=rank) for rank in finding.waiting_ranks]
    alike: dict[Hashable, list[State]] = {}
    for state in waiters or [node for node in above if node.rank is None]:
        alike.setdefault((state.position and state.position.call.op, place_of(stack_of(state))), []).append(state)
    groups = sorted(alike.values(), key=lambda states: -len(states))[: _MAX_GROUPS - 1]
    origin = [State("origin", rank=rank) for rank in finding.culprit_ranks] or [State("origin")]
    state_groups = [StateGroup(states, place_of(stack_of(states[0])), False, (0,)) for states in groups]
    return [StateGroup(origin, finding.went_wrong_at or finding.stuck_at, True, is_origin=True), *state_groups]


def roster(graph: Graph) -> list[StateGroup]:
    """Each rank, whether or not the job is stuck. A job without ranks has a row for each process that trains."""
    nodes = [graph.trainer(process) for _, process in sorted(graph.job.ranks.items())] or graph.starts
    root_cause = {node for found in graph.root_causes for node in found.path}
    return [StateGroup([node], place_of(node.stack), node in root_cause) for node in nodes]
