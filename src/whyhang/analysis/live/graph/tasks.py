"""The edges of an event loop, and of a task that awaits other tasks, a queue, an event, a lock or a future."""

from whyhang.analysis.live.graph.actors import busy_workers
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.graph.surroundings import Surroundings


def event_loop(near: Surroundings, node: Node) -> bool:
    """Without a timer or a connection, only another thread can wake it, whatever its tasks await."""
    assert node.thread and node.process
    tasks = [task for task in near.tasks(node.process) if task.thread and task.thread.loop == node.thread.ident]
    near.anything(node)
    peers = near.other_ends(node, node.thread.syscall.files if node.thread.syscall else ())
    node.targets += [*tasks, *near.whole(peer for peer in peers if peer is not node.process)]
    main = [task for task in near.future_owners(node) if task.frame and not task.routine]
    node.leads = main or [task for task in tasks if task.frame and not task.routine] or near.future_owners(node)
    # A native thread may be meant to complete a bare future, and those of a GPU's process are not looked at.
    is_understood = all(task.kind == "awaits" and task.wait.variety != "async_future" for task in tasks)
    return bool(tasks) and is_understood and not node.process.uses_gpu


def awaits(near: Surroundings, node: Node) -> bool:
    assert node.thread and node.process
    node.leads = near.future_owners(node) or _holders(near, node)
    if not node.leads:
        sharers = near.by_ident(node, node.thread.sharers)
        node.polled = sharers or near.tasks(node.process)
        useful = (other for other in sharers if other.kind not in ("poll", "event_loop"))
        node.leads = _not_behind(near, node, list(useful))
    if not node.leads and node.wait.variety == "async_future" and "ray" in node.process.versions:
        node.leads = busy_workers(near, node)
    if not node.leads and not node.thread.sharers:
        node.leads = _not_behind(near, node, [other for other in near.blocked(node) if other.kind != "awaits"])
    node.targets = list(node.leads)
    return False


def _holders(near: Surroundings, node: Node) -> list[Node]:
    wanted = node.thread.wants if node.thread and node.wait.variety == "async_lock" else None
    keys = ((task, {held.key for held in task.thread.holds}) for task in near.tasks(node.process) if task.thread)
    return [task for task, held in keys if wanted and wanted.key in held]


def _not_behind(near: Surroundings, node: Node, others: list[Node]) -> list[Node]:
    """Without those that wait for the same thing, or for this task itself."""

    def wanted(one: Node) -> object:
        return one.thread and one.thread.wants and one.thread.wants.key, one.wait.variety

    others = [other for other in others if wanted(other) != wanted(node)]
    return [other for other in others if node not in reachable([other], near.future_owners)]
