"""Every rank waits in the store, so nobody is left to set a key."""

from whyhang.analysis.live.causes.candidates import MAX_GROUPS, Candidate
from whyhang.analysis.live.graph import Graph, Node
from whyhang.analysis.live.states import ranks_of
from whyhang.model import Fact


def all_wait_for_keys(graph: Graph) -> bool:
    return len(graph.starts) >= graph.job.world_size > 1 and all(root.kind == "store" for root in graph.starts)


def explain_keys(graph: Graph) -> Candidate:
    """The keys show how the ranks differ, but not which of them is wrong."""
    alike: dict[object, list[Node]] = {}
    for root in graph.starts:
        alike.setdefault((root.wait.target, root.frame), []).append(root)
    sides, ranks = sorted(alike.values(), key=len), ranks_of(graph.starts)
    facts = [Fact("no_key_comes", ranks, states=sides[0])]
    facts += [Fact("wants_key", states=side, stack=side[0].stack) for side in sides[:MAX_GROUPS]]
    return Candidate("rank_stuck", facts, stuck_at=sides[0][0].frame, involved=ranks)
