"""The edges of a thread that waits for other processes. Each rule is an `EdgeRule` of `links.py`."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge.python_frames import in_queue_get
from whyhang.knowledge.stacks import in_loader_worker, library_part
from whyhang.model import Kind, Process, Syscall

_LAST_STANDARD_FD = 2
"""Standard input, output and error are the descriptors up to this one."""


def link_store(around: Surroundings, node: Node) -> bool:
    """Link a wait for a key to the other ranks. The leads are those that do not wait at the store themselves."""
    node.targets = around.process_nodes(other for other in around.job.ranks.values() if other is not node.process)
    node.leads = [target for target in node.targets if not _waits_at_the_store(around, target.process)]
    return False


def _waits_at_the_store(around: Surroundings, process: Process | None) -> bool:
    main = next((thread for thread in around.threads(process) if thread.is_main_thread), None)
    return main is not None and main.kind is Kind.STORE


def link_loader(around: Surroundings, node: Node) -> bool:
    """Link a wait for a batch to the loader's workers that are fetching one, and to children that are stopped."""
    children = around.children(node)
    grandchildren = [grandchild for child in children for grandchild in around.job.children(child)]
    fetching: list[Node] = []
    for process in (*children, *grandchildren):
        fetching.extend(filter(_fetches_a_batch, around.threads(process)))
    stopped = around.process_nodes(child for child in children if child.state == "stopped")
    if not fetching and not stopped:
        return link_to_anything(around, node)
    node.leads = fetching + stopped
    # The thread that pins memory may still have a batch to hand over.
    pinning = [other for other in around.siblings(node) if other.thread and other.thread.computes and not other.frame]
    node.targets = node.leads + pinning
    return True


def _fetches_a_batch(thread: Node) -> bool:
    """Whether a thread is a loader's worker that is not just waiting for its next indices."""
    if not in_loader_worker(thread.stack):
        return False
    return thread.frame is not None or not in_queue_get(library_part(thread.stack))


def link_child(around: Surroundings, node: Node) -> bool:
    """Link a wait for a child to the one that its system call names, or else to all."""
    assert node.process
    call = node.thread.syscall if node.thread else None
    named = around.job.find(node.process.host, call.pid) if call and call.kind == "child" else None
    node.point_at([around.process_node(named)] if named else around.child_nodes(node))
    return bool(node.targets) and all(target.kind is not Kind.EXITED for target in node.targets)


def link_file_lock(around: Surroundings, node: Node) -> bool:
    """Link a wait for a file lock to the process that holds it."""
    assert node.process and node.thread and node.thread.syscall
    holder = around.job.find(node.process.host, node.thread.syscall.pid)
    if holder is None or holder.state == "exited":
        return link_to_anything(around, node)
    node.point_at([around.process_node(holder)])
    return True


def link_pipe(around: Surroundings, node: Node) -> bool:
    """Link a wait on pipes to the processes that have their other ends."""
    assert node.process and node.thread
    call = node.thread.syscall
    if call is None:
        return link_to_anything(around, node)
    host = node.process.host
    writes = _waits_to_write(node.process, call)
    at_other_end: dict[int, Process] = {}
    may_lead_outside = False
    for name in call.files:
        for process, file in around.holders_of(host, name):
            is_other_end = file.reads if writes else file.writes
            if is_other_end:
                at_other_end[id(process)] = process
            # What the top process was given at its start may have other ends, outside the job.
            if file.fd <= _LAST_STANDARD_FD and around.job.find(host, process.parent) is None:
                may_lead_outside = True
    node.targets = around.process_nodes(at_other_end.values())
    node.leads = _nearest_ends(node)
    only_pipes = all(name.startswith("pipe:") for name in call.files)
    return bool(node.targets) and only_pipes and not may_lead_outside


def _waits_to_write(process: Process, call: Syscall) -> bool:
    if call.kind == "poll":
        return not any(file.reads for file in process.files if file.name in call.files)
    return call.kind == "write"


def _nearest_ends(node: Node) -> list[Node]:
    """Return the leads among the ends of a pipe: its own children, else its rank's processes, else the only end."""
    assert node.process
    same_rank = [end for end in node.targets if end.rank == node.rank and end.process is not node.process]
    children = [end for end in same_rank if end.process and end.process.parent == node.process.pid]
    if same_rank:
        return children or same_rank
    return list(node.targets) if len(node.targets) == 1 else []
