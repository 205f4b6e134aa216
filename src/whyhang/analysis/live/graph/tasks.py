"""The edges of an event loop, and of a task that awaits other tasks, a queue, an event, a lock or a future.

Each rule is an `EdgeRule` of `links.py`.
"""

from whyhang.analysis.live.graph.actors import busy_workers
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.graph.servers import link_to_servers
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge import waits
from whyhang.knowledge.programs import has_loaded_ray
from whyhang.model import Kind


def link_event_loop(around: Surroundings, node: Node) -> bool:
    """Link an event loop to its tasks, and to the processes that it is connected to.

    Without a timer or a connection, only another thread can wake it, whatever its tasks await.
    """
    assert node.thread and node.process
    tasks = [task for task in around.tasks(node.process) if task.thread and task.thread.loop == node.thread.ident]
    link_to_anything(around, node)
    peers = around.other_ends(node, node.thread.syscall.files if node.thread.syscall else ())
    node.targets.extend(tasks)
    node.targets.extend(around.process_nodes(peer for peer in peers if peer is not node.process))
    main_tasks = around.future_owners(node)
    node.leads = _doing_the_users_work(main_tasks) or _doing_the_users_work(tasks) or main_tasks
    if not tasks:
        link_to_servers(around, node)
    # A native thread may be meant to complete a bare future, and those of a GPU's process are not sampled.
    is_understood = all(task.kind is Kind.AWAITS and task.wait.type is not waits.ASYNC_FUTURE for task in tasks)
    return bool(tasks) and is_understood and not node.process.uses_gpu


def _doing_the_users_work(tasks: list[Node]) -> list[Node]:
    return [task for task in tasks if task.frame and not task.routine]


def link_await(around: Surroundings, node: Node) -> bool:
    """Link a task to whatever should complete what it awaits, from the surest evidence down to a guess."""
    assert node.thread and node.process
    leads = around.future_owners(node) or _lock_holders(around, node)
    if not leads:
        sharers = around.by_ident(node, node.thread.sharers)
        node.watched = sharers or around.tasks(node.process)
        useful = [other for other in sharers if other.kind not in (Kind.POLL, Kind.EVENT_LOOP)]
        leads = _not_behind(around, node, [other for other in useful if not around.is_beside(other, node)])
    if not leads and node.wait.type is waits.ASYNC_FUTURE and has_loaded_ray(node.process):
        leads = busy_workers(around, node)
    if not leads and not node.thread.sharers:
        wakers = [other for other in around.likely_wakers(node) if other.kind is not Kind.AWAITS]
        leads = _not_behind(around, node, wakers)
    node.point_at(leads)
    return False


def _lock_holders(around: Surroundings, node: Node) -> list[Node]:
    """Return the tasks that hold the asyncio lock that a task awaits."""
    wanted = node.thread.wants if node.thread else None
    if wanted is None or node.wait.type is not waits.ASYNC_LOCK:
        return []
    holders = []
    for task in around.tasks(node.process):
        if task.thread and any(held.key == wanted.key for held in task.thread.holds):
            holders.append(task)
    return holders


def _not_behind(around: Surroundings, node: Node, others: list[Node]) -> list[Node]:
    """Return `others` without those that wait for the same thing as a task, or for that task itself."""
    others = [other for other in others if not _wait_for_the_same(node, other)]
    return [other for other in others if node not in reachable([other], around.future_owners)]


def _wait_for_the_same(one: Node, other: Node) -> bool:
    return one.wait.type.name == other.wait.type.name and _wanted_key(one) == _wanted_key(other)


def _wanted_key(node: Node) -> str | None:
    return node.thread.wants.key if node.thread and node.thread.wants else None
