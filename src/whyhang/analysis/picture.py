"""Who waits for whom, as the groups of a picture or the rows of a table."""

from collections.abc import Hashable, Sequence

from whyhang.analysis.live.graph import Graph, Node
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.postmortem.precedence import RankedSignal
from whyhang.knowledge.stacks import place_of, stack_of
from whyhang.model import Finding, Frame, Kind, State, StateGroup

_MAX_GROUPS = 24
"""The most boxes in a picture."""
_NOT_DRAWN = frozenset({Kind.OPERATION, Kind.PROCESS})
"""The kinds of node that only pass a wait on. An arrow goes through them."""


def of_waits(graph: Graph) -> list[StateGroup]:
    """Return the wait graph, with nodes in the same state folded into one group. Root causes come first."""
    at_a_root_cause = {node for root_cause in graph.root_causes for node in root_cause.nodes}
    alike: dict[Hashable, list[Node]] = {}
    for node in reachable(graph.starts, lambda node: node.leads):
        if node.kind not in _NOT_DRAWN:
            doing = node.position.call.op if node.position else node.kind
            alike.setdefault((node in at_a_root_cause, doing, _line_of(node)), []).append(node)

    groups = sorted(alike.values(), key=lambda nodes: (nodes[0] not in at_a_root_cause, -len(nodes)))[:_MAX_GROUPS]
    index_of = {node: index for index, nodes in enumerate(groups) for node in nodes}
    state_groups = []
    for nodes in groups:
        awaited = {index_of[node] for node in _awaited_by(nodes) if node in index_of}
        state_group = StateGroup(
            states=nodes,
            at=_line_of(nodes[0]),
            is_root_cause=nodes[0] in at_a_root_cause,
            waits_for=tuple(sorted(awaited)),
        )
        state_groups.append(state_group)
    return state_groups


def _awaited_by(nodes: list[Node]) -> set[Node]:
    awaited = set()
    for lead in {lead for node in nodes for lead in node.leads}:
        if lead.kind in _NOT_DRAWN:
            awaited.update(lead.leads)
        else:
            awaited.add(lead)
    return awaited


def of_a_failure(graph: Graph, best: RankedSignal, finding: Finding) -> list[StateGroup]:
    """Return the picture of a post-mortem: what went wrong first, and then the ranks that waited or failed for it."""
    culprits = [State(Kind.PROCESS, rank=rank) for rank in finding.culprit_ranks]
    origin = StateGroup(
        states=culprits or [State(Kind.PROCESS)],
        at=finding.went_wrong_at or finding.stuck_at,
        is_root_cause=True,
        is_origin=True,
    )

    alike: dict[Hashable, list[State]] = {}
    for state in _waiters(graph, best, finding.waiting_ranks):
        operation = state.position.call.op if state.position else None
        alike.setdefault((operation, _line_of(state)), []).append(state)
    state_groups = [origin]
    for states in sorted(alike.values(), key=len, reverse=True)[: _MAX_GROUPS - 1]:
        state_groups.append(StateGroup(states, at=_line_of(states[0]), is_root_cause=False, waits_for=(0,)))
    return state_groups


def _waiters(graph: Graph, best: RankedSignal, ranks: Sequence[int]) -> list[State]:
    """Return the most telling state of each of `ranks`. With no ranks, return the waiters that have none."""
    seen: list[State] = []
    for root_cause in (*graph.root_causes, *best.root_causes[:1]):
        seen += root_cause.waiters
    seen += best.waiters
    if not ranks:
        return [state for state in seen if state.rank is None]
    # A state that names its operation is sorted last, so that it replaces one that does not.
    by_rank = {state.rank: state for state in sorted(seen, key=lambda state: state.position is not None)}
    return [by_rank.get(rank) or State(Kind.VICTIM, rank=rank) for rank in ranks]


def of_each_rank(graph: Graph) -> list[StateGroup]:
    """Return a row for each rank, stuck or not. A job without ranks has a row for each process that trains."""
    trainers = [graph.trainer(graph.job.ranks[rank]) for rank in sorted(graph.job.ranks)]
    holding_up = {node for root_cause in graph.root_causes for node in root_cause.path}
    return [StateGroup([node], place_of(node.stack), node in holding_up) for node in trainers or graph.starts]


def _line_of(state: State) -> Frame | None:
    return place_of(stack_of(state))
