"""The edges of a thread that waits for a lock, a future, another thread, a child or a pipe."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge.native_frames import loads_a_library
from whyhang.knowledge.stacks import has, in_backward, in_loader_worker, library_part, own_code
from whyhang.model import Lock, Thread


def native(near: Surroundings, node: Node) -> bool:
    if node.wait.endless:  # A native pool's thread, which only its own process can wake.
        return True
    near.anything(node)
    if in_backward(node.stack):  # On a GPU, and before torch 1.6, the pass runs on a thread of autograd's.
        node.leads = [t for t in near.siblings(node) if has(t.stack[-1:], "autograd/function.py", "apply")]
    if node.wait.variety == "loader_lock":
        loading = (t for t in near.siblings(node) if t.thread and loads_a_library(t.thread.native_stack))
        node.leads = [other for other in loading if other.wait.variety != "loader_lock"]
    elif node.wait.variety == "torch_future":
        node.leads = near.blocked(node)
    elif node.wait.variety == "rpc":  # Torch runs the function on a native thread of the callee.
        callees = [p for p in near.job.processes if p is not node.process and p.state == "alive"]
        node.targets += near.whole(callees)
        serving = (t for process in callees for t in near.threads(process) if t.frame and not t.routine)
        node.leads = [thread for thread in serving if has(thread.stack[-1:], "rpc/internal.py")]
    elif node.wait.variety == "peers":
        _peers(near, node)
    return False


def _peers(near: Surroundings, node: Node) -> None:
    """Processes that have not said which rank they are show by their connections that they are one group."""
    connected = near.other_ends(node, [file.name for file in node.process.files] if node.process else [])
    peers = [p for p in connected if p.communicates and p is not node.process]
    node.targets += near.whole(peers)
    trainers = (thread for peer in peers for thread in near.threads(peer) if thread.thread is peer.trainer)
    node.leads = [t for t in trainers if t.wait != node.wait or own_code(t.stack) != own_code(node.stack)]


def gil(near: Surroundings, node: Node) -> bool:
    node.targets = node.leads = [other for other in near.siblings(node) if other.thread and other.thread.holds_gil]
    return False


def store(near: Surroundings, node: Node) -> bool:
    node.targets = near.whole(p for p in near.job.ranks.values() if p is not node.process)
    node.leads = [target for target in node.targets if _main_kind(near, target) != "store"]
    return False


def _main_kind(near: Surroundings, whole: Node) -> str:
    return next((t.kind for t in near.threads(whole.process) if t.thread and t.thread.main), whole.kind)


def lock(near: Surroundings, node: Node) -> bool:
    assert node.thread
    if (lock := node.thread.wants) is None:
        return near.anything(node)
    others = (other for other in near.threads(node.process) if other is not node or not lock.reentrant)
    holders = [other for other in others if other.thread and _holds(other.thread, lock)]
    if holders and lock.exact:
        node.targets = node.leads = holders
        # What was not taken by a `with`, any thread may be meant to release.
        held = (own for holder in holders if holder.thread for own in holder.thread.holds if own.key == lock.key)
        lines = (near.job.source(own.frame).text.lstrip() for own in held)
        if not lock.reentrant and not all(line.startswith("with ") for line in lines):
            node.targets = list(dict.fromkeys([*holders, *near.siblings(node)]))
        return True
    complete = signal(near, node)
    node.leads = holders or node.leads
    return complete


def join(near: Surroundings, node: Node) -> bool:
    assert node.thread
    everyone = near.threads(node.process)
    joined = [t for t in everyone if node.thread.joins and t.thread and t.thread.ident == node.thread.joins]
    if not joined:
        node.polled = near.siblings(node)
        return signal(near, node)
    node.targets = node.leads = joined
    if joined[0].frame is None:  # A pool's own thread: the workers behind it say more.
        node.leads = near.blocked(node) or joined
    return True


def shutdown(near: Surroundings, node: Node) -> bool:
    others = [t for t in near.threads(node.process) if t is not node and t.thread and not t.thread.native]
    node.targets = [other for other in others if other.thread and not other.thread.daemon]
    node.leads = [other for other in node.targets if other.frame] or node.targets
    return bool(node.targets) and all(other.thread and other.thread.daemon is False for other in node.targets)


def signal(near: Surroundings, node: Node) -> bool:
    assert node.thread and node.process
    call, process = node.thread.syscall, node.process
    shared = has(library_part(node.stack), "multiprocessing/synchronize.py") or (call and not call.private)
    node.targets, node.leads = near.siblings(node), near.future_owners(node) or near.blocked(node)
    if shared:
        others = (p for p in near.job.processes if p.host == process.host and p is not process)
        node.targets += near.whole(p for p in others if p.state != "exited")
        return False
    if near.has_pools(node):
        node.targets += near.whole(near.children(node))
    parent = near.job.find(process.host, process.parent)
    is_a_tool = parent is not None and parent.probed and not process.probed  # It may have an alarm that ends it.
    return call is not None and not is_a_tool


def loader(near: Surroundings, node: Node) -> bool:
    children = near.children(node)
    descendants = children + [below for child in children for below in near.job.children(child)]
    workers = [t for child in descendants for t in near.threads(child) if in_loader_worker(t.stack)]
    stopped = [child for child in near.children(node) if child.state == "stopped"]
    fetching = [t for t in workers if t.frame or not has(library_part(t.stack), "queues.py", "get")]
    if not fetching and not stopped:
        return near.anything(node)
    node.leads = fetching + near.whole(stopped)
    # The thread that pins memory may still have a batch to hand over.
    node.targets = node.leads + [t for t in near.siblings(node) if t.thread and t.thread.computes and not t.frame]
    return True


def child(near: Surroundings, node: Node) -> bool:
    assert node.process
    call = node.thread.syscall if node.thread else None
    named = near.job.find(node.process.host, call.pid) if call and call.kind == "child" else None
    node.targets = node.leads = near.whole([named] if named else near.children(node))
    return bool(node.targets) and all(target.kind != "exited" for target in node.targets)


def file_lock(near: Surroundings, node: Node) -> bool:
    assert node.process and node.thread and node.thread.syscall
    holder = near.job.find(node.process.host, node.thread.syscall.pid)
    if holder is None or holder.state == "exited":
        return near.anything(node)
    node.targets = node.leads = near.whole([holder])
    return True


def pipe(near: Surroundings, node: Node) -> bool:
    assert node.process and node.thread
    call, host = node.thread.syscall, node.process.host
    if call is None:
        return near.anything(node)
    own = [file for file in node.process.files if file.name in call.files]
    writes = call.kind == "write" or (call.kind == "poll" and not any(file.reads for file in own))
    ends = [pair for name in call.files for pair in near.open_files.get((host, name), ())]
    others = {id(p): p for p, file in ends if (file.reads if writes else file.writes)}
    node.targets = near.whole(others.values())
    own_rank = [t for t in node.targets if t.rank == node.rank and t.process is not node.process]
    below = [t for t in own_rank if t.process and t.process.parent == node.process.pid]
    node.leads = below or own_rank or [t for t in node.targets if len(others) == 1]
    # What the top process was given at its start may have other ends, outside the job.
    inherited = any(near.job.find(host, p.parent) is None and file.fd <= 2 for p, file in ends)
    return bool(others) and not inherited and all(name.startswith("pipe:") for name in call.files)


def _holds(thread: Thread, lock: Lock) -> bool:
    return thread.ident == lock.owner if lock.owner else any(held.key == lock.key for held in thread.holds)
