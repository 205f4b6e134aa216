"""Every rank waits in the store, so nobody is left to set a key."""

from collections.abc import Hashable

from whyhang.analysis.live.causes.candidates import MAX_GROUPS, Candidate
from whyhang.analysis.live.graph import Graph, Node
from whyhang.analysis.live.states import ranks_of
from whyhang.model import Fact, Kind


def all_wait_for_keys(graph: Graph) -> bool:
    """Whether the job has several ranks, and every one of them waits in a store."""
    world_size = graph.job.world_size
    if world_size <= 1 or len(graph.starts) < world_size:
        return False
    return all(start.kind is Kind.STORE for start in graph.starts)


def explain_keys(graph: Graph) -> Candidate:
    """Return a candidate that accuses nobody: the keys show how the ranks differ, but not which of them is wrong."""
    by_key_and_line: dict[Hashable, list[Node]] = {}
    for start in graph.starts:
        by_key_and_line.setdefault((start.wait.target, start.frame), []).append(start)
    sides = sorted(by_key_and_line.values(), key=len)
    ranks = ranks_of(graph.starts)
    facts = [Fact("no_key_comes", ranks, states=sides[0])]
    for side in sides[:MAX_GROUPS]:
        facts.append(Fact("wants_key", states=side, stack=side[0].stack))
    return Candidate("rank_stuck", facts, stuck_at=sides[0][0].frame, involved=ranks)
