"""What can never move: all that is left after removing whatever can still advance."""

from collections.abc import Iterable

from whyhang.analysis.graph.nodes import Node


def doomed_among(nodes: Iterable[Node]) -> set[Node]:
    doomed = {node for node in nodes if node.certain and node.basis == "observed"}
    waiters: dict[Node, list[Node]] = {}
    left = {node: sum(target in doomed for target in node.targets) for node in doomed}
    for node in doomed:
        for target in node.targets:
            waiters.setdefault(target, []).append(node)

    def may_advance(node: Node) -> bool:
        if node.operation and node.operation.needs_all:
            return not node.operation.rivals and left[node] == 0
        return left[node] < len(node.targets)

    queue = [node for node in doomed if may_advance(node)]
    while queue:
        node = queue.pop()
        if node in doomed:
            doomed.remove(node)
            for waiter in waiters.get(node, ()):
                left[waiter] -= 1
                if waiter in doomed and may_advance(waiter):
                    queue.append(waiter)
    return doomed
