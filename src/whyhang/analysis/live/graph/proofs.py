"""What can never move. A wait is closed if all that could end it is known, and doomed if all of that is doomed."""

from collections.abc import Iterable, Sequence

from whyhang.analysis.live.graph.nodes import Node
from whyhang.knowledge.faults import NO_WAKE_UPS
from whyhang.knowledge.stacks import awaits_orders, is_housekeeping, library_part, packages_in

_NATIVE_CALLBACKS = frozenset({"ray", "grpc"})


def may_serve(thread: Node, waiter: Node) -> bool:
    """Any thread of a process may end another's wait, unless it is known to mind its own business."""
    if is_housekeeping(thread.stack):
        return not packages_in(thread.stack).isdisjoint(packages_in(library_part(waiter.stack)))
    return not awaits_orders(thread.stack) or waiter.kind == "loader"


def is_exposed(node: Node) -> bool:
    """Code that is on no stack could run at any time: a signal handler, or a callback from a native thread."""
    process, thread = node.process, node.thread
    if process is None or thread is None or not process.python:
        return False
    in_rpc = any("torch/distributed/rpc/" in frame.file for frame in thread.stack)
    has_handlers = thread.main and not NO_WAKE_UPS.issuperset(process.handles)
    return in_rpc or has_handlers or not _NATIVE_CALLBACKS.isdisjoint(process.versions)


def has_loose_operations(threads: Sequence[Node]) -> bool:
    """Of one process. An operation that no thread waits in can finish, and complete a future or run a callback."""
    awaited = {thread.position.pending.group for thread in threads if thread.position and thread.position.pending}
    return any(p.group not in awaited for thread in threads[:1] if thread.process for p in thread.process.pending)


def deadlocked_among(nodes: Iterable[Node]) -> set[Node]:
    deadlocked = {node for node in nodes if node.certain and node.basis == "observed"}
    waiters: dict[Node, list[Node]] = {}
    left = {node: sum(target in deadlocked for target in node.enders) for node in deadlocked}
    for node in deadlocked:
        for target in node.enders:
            waiters.setdefault(target, []).append(node)

    def may_advance(node: Node) -> bool:
        if node.operation and node.operation.needs_all:
            return not node.operation.rivals and left[node] == 0
        return left[node] < len(node.enders)

    queue = [node for node in deadlocked if may_advance(node)]
    while queue:
        node = queue.pop()
        if node in deadlocked:
            deadlocked.remove(node)
            for waiter in waiters.get(node, ()):
                left[waiter] -= 1
                if waiter in deadlocked and may_advance(waiter):
                    queue.append(waiter)
    return deadlocked
