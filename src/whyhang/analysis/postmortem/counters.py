"""The root causes that a log's counters of collectives are enough to show.

The wait graph of a log is built from those counters. Most of its root causes mean nothing, because a rank that is
missing from a log may only have been left out. Two kinds stand: ranks that disagree, and ranks that are seen to lag.
"""

from whyhang.analysis.live.graph import Graph, Node, Operation, RootCause
from whyhang.analysis.live.states import ROOTED


def counters_that_clash(graph: Graph) -> list[RootCause]:
    """Return the root causes in which ranks gave one number to calls that cannot pair."""
    return [root_cause for root_cause in graph.root_causes if _has_a_clash(root_cause)]


def counters_that_lag(graph: Graph) -> list[RootCause]:
    """Return the root causes that are a rank which the log shows to be behind the others."""
    overtaken = _operation_with_one_rank_left(graph)
    lagging = []
    for root_cause in graph.root_causes:
        node = root_cause.nodes[0]
        is_overtaken = overtaken is not None and node.operation is overtaken
        if (_has_nothing_pending(node) or is_overtaken) and not _has_a_clash(root_cause):
            lagging.append(root_cause)
    return lagging


def _has_a_clash(root_cause: RootCause) -> bool:
    return any(node.operation and node.operation.rivals for node in root_cause.nodes)


def _has_nothing_pending(node: Node) -> bool:
    """Whether the node is a rank whose counters are in the log, and show it in no collective."""
    if node.position or node.process is None or node.process.history is None:
        return False
    return bool(node.process.history.groups)


def _operation_with_one_rank_left(graph: Graph) -> Operation | None:
    """Return the operation that others have finished, if just one rank of three or more is still in such a one."""
    overtaken = []
    for root_cause in graph.root_causes:
        node = root_cause.nodes[0]
        if node.operation and not node.targets and node.operation.finished_by and node.operation.op not in ROOTED:
            overtaken.append(node.operation)
    left_behind = sum(len(operation.waiters) for operation in overtaken)
    if left_behind == 1 and len(graph.job.ranks) > 2:
        return overtaken[0]
    return None
