"""The edges of a thread that waits for other threads of its process. Each rule is an `EdgeRule` of `links.py`."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge.python_frames import in_multiprocessing_lock
from whyhang.knowledge.stacks import library_part
from whyhang.knowledge.syntax import is_a_with_statement
from whyhang.knowledge.torch_frames import serves_an_rpc
from whyhang.model import Job, Kind, Lock, Thread


def link_lock(around: Surroundings, node: Node) -> bool:
    """Link a thread that wants a lock to its holders. A thread can be its own holder, unless the lock is reentrant."""
    assert node.thread
    lock = node.thread.wants
    if lock is None:
        return link_to_anything(around, node)
    others = [other for other in around.threads(node.process) if other is not node or not lock.reentrant]
    holders = [other for other in others if other.thread and _holds(other.thread, lock)]
    if not holders or not lock.exact:
        has_all_edges = link_signal(around, node)
        node.leads = holders or node.leads
        return has_all_edges
    node.point_at(holders)
    # What was not taken by a `with`, any thread may be meant to release.
    if not lock.reentrant and not all(_took_it_in_a_with(around.job, holder, lock) for holder in holders):
        node.targets = list(dict.fromkeys([*holders, *around.siblings(node)]))
    return True


def _holds(thread: Thread, lock: Lock) -> bool:
    if lock.owner:
        return thread.ident == lock.owner
    return any(held.key == lock.key for held in thread.holds)


def _took_it_in_a_with(job: Job, holder: Node, lock: Lock) -> bool:
    assert holder.thread
    lines = [job.source(held.frame).text for held in holder.thread.holds if held.key == lock.key]
    return all(is_a_with_statement(line) for line in lines)


def link_join(around: Surroundings, node: Node) -> bool:
    """Link a thread to the one that it joins. Where that is not known, it may be any."""
    assert node.thread
    ident = node.thread.joins
    joined = [other for other in around.threads(node.process) if other.thread and other.thread.ident == ident]
    if not ident or not joined:
        node.watched = around.siblings(node)
        return link_signal(around, node)
    node.point_at(joined)
    if joined[0].frame is None:  # A pool's own thread: the workers behind it say more.
        node.leads = around.likely_wakers(node) or joined
    return True


def link_shutdown(around: Surroundings, node: Node) -> bool:
    """Link an interpreter that is ending to the Python threads that are not known to be daemons."""
    node.targets = []
    for other in around.threads(node.process):
        if other is not node and other.thread and not other.thread.native and not other.thread.daemon:
            node.targets.append(other)
    node.leads = [other for other in node.targets if other.frame] or node.targets
    return bool(node.targets) and all(other.thread and other.thread.daemon is False for other in node.targets)


def link_signal(around: Surroundings, node: Node) -> bool:
    """Link a wait for an event, a condition, a queue or a future to whatever could set it."""
    assert node.thread and node.process
    call = node.thread.syscall
    process = node.process
    node.targets = around.siblings(node)
    node.leads = around.future_owners(node) or around.likely_wakers(node)
    if not node.leads and node.kind is Kind.SIGNAL and serves_an_rpc(node.stack) and not node.thread.trains:
        node.leads = around.trainers_yet_to_call(node)
    is_shared = in_multiprocessing_lock(library_part(node.stack)) or (call is not None and not call.private)
    if is_shared:
        for other in around.job.processes:
            if other.host == process.host and other is not process and other.state != "exited":
                node.targets.append(around.process_node(other))
        return False
    if around.has_process_pool(node):
        node.targets.extend(around.child_nodes(node))
    parent = around.job.find(process.host, process.parent)
    is_a_tool = parent is not None and parent.probed and not process.probed  # It may have an alarm that ends it.
    return call is not None and not is_a_tool
