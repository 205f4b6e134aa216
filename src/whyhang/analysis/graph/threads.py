"""The edges of the wait graph within a machine: locks, threads, children, pipes and sockets."""

import functools
import re
from collections.abc import Callable, Iterable

from whyhang.analysis.graph.nodes import Node
from whyhang.analysis.graph.proofs import has_loose_operations, is_exposed, may_serve
from whyhang.analysis.states import Scene
from whyhang.analysis.states.threads import idle_for
from whyhang.knowledge import syntax
from whyhang.knowledge.stacks import (
    awaits_orders,
    has,
    in_backward,
    in_loader_worker,
    is_housekeeping,
    library_part,
    own_frame,
)
from whyhang.model import Lock, OpenFile, Process, Thread, WaitKind
from whyhang.model.process import SETTLED_S

_HELPER_COMMAND = re.compile(r"resource_tracker|semaphore_tracker|torch_shm_manager|wandb")


class Linker:
    def __init__(self, job: Scene, threads: dict[int, list[Node]], wholes: dict[int, Node]) -> None:
        """Both maps are keyed by the `id` of a process."""
        self._job, self._threads, self._wholes = job, threads, wholes

    def link(self, node: Node) -> None:
        complete = RULES[node.wait.kind](self, node)
        idle = idle_for(node.thread) if node.thread else None
        node.certain = complete and node.wait.endless and (idle or 0) >= SETTLED_S and not is_exposed(node)
        node.certain = node.certain and not has_loose_operations(self._threads[id(node.process)])
        if node.certain:
            node.others = [*self._siblings(node), *self._whole(self._children(node))]

    def link_whole(self, node: Node) -> None:
        """A process can act if any of its threads can."""
        process = node.process
        assert process
        threads = [thread for thread in self._threads[id(process)] if not is_housekeeping(thread.stack)]
        node.targets = [thread for thread in threads if not awaits_orders(thread.stack)]
        node.leads = [thread for thread in node.targets if thread.thread and thread.thread.main] or node.targets[:1]
        is_seen = bool(threads) and (not process.python or any(thread.stack for thread in process.threads))
        node.certain = is_seen or (node.kind == "exited" and process.rank is not None and not process.replaceable)

    def _siblings(self, node: Node) -> list[Node]:
        return [other for other in self._threads[id(node.process)] if other is not node and may_serve(other, node)]

    def _children(self, node: Node) -> list[Process]:
        children = self._job.children(node.process) if node.process else []
        return [c for c in children if c.state != "exited" and not _HELPER_COMMAND.search(" ".join(c.command))]

    def _whole(self, processes: Iterable[Process]) -> list[Node]:
        return [self._wholes[id(process)] for process in processes]

    def _anything_nearby(self, node: Node) -> bool:
        """Nothing says what would end this wait, so work by any thread or child counts, but none is blamed."""
        node.targets = self._siblings(node) + self._whole(self._children(node))
        if node.frame is None and node.process and node.process.rank is None and node.kind == "poll":
            node.leads = self._whole(self._children(node))  # A launcher.
        source = self._job.source(node.frame)
        lines = [block.text for block in (*source.blocks, *source.bypasses, *source.later_breaks)]
        if any(syntax.calls(line, "is_alive") for line in lines):
            node.polled = node.targets
        elif any(map(syntax.polls_a_child, lines)) or has(library_part(node.stack), "subprocess.py"):
            node.polled = self._whole(self._children(node))
        return False

    def _native(self, node: Node) -> bool:
        if node.wait.endless:  # A native pool's thread, which only its own process can wake.
            return True
        self._anything_nearby(node)
        if in_backward(node.stack):  # On a GPU, and before torch 1.6, the pass runs on a thread of autograd's.
            node.leads = [t for t in self._siblings(node) if has(t.stack[-1:], "autograd/function.py", "apply")]
        return False

    def _gil(self, node: Node) -> bool:
        node.targets = node.leads = [other for other in self._siblings(node) if other.thread and other.thread.holds_gil]
        return False

    def _store(self, node: Node) -> bool:
        node.targets = self._whole(p for p in self._job.ranks.values() if p is not node.process)
        node.leads = [target for target in node.targets if self._main_kind(target) != "store"]
        return False

    def _main_kind(self, whole: Node) -> str:
        return next((t.kind for t in self._threads[id(whole.process)] if t.thread and t.thread.main), whole.kind)

    def _lock(self, node: Node) -> bool:
        assert node.thread
        if (lock := node.thread.wants) is None:
            return self._anything_nearby(node)
        others = (other for other in self._threads[id(node.process)] if other is not node or not lock.reentrant)
        holders = [other for other in others if other.thread and _holds(other.thread, lock)]
        if holders and lock.exact:
            node.targets = node.leads = holders
            # What was not taken by a `with`, any thread may be meant to release.
            held = (own for holder in holders if holder.thread for own in holder.thread.holds if own.key == lock.key)
            lines = (self._job.source(own.frame).text.lstrip() for own in held)
            if not lock.reentrant and not all(line.startswith("with ") for line in lines):
                node.targets = list(dict.fromkeys([*holders, *self._siblings(node)]))
            return True
        complete = self._signal(node)
        node.leads = holders or node.leads
        return complete

    def _join(self, node: Node) -> bool:
        assert node.thread
        everyone = self._threads[id(node.process)]
        joined = [t for t in everyone if node.thread.joins and t.thread and t.thread.ident == node.thread.joins]
        if not joined:
            node.polled = self._siblings(node)
            return self._signal(node)
        node.targets = node.leads = joined
        if joined[0].frame is None:  # A pool's own thread: the workers behind it say more.
            node.leads = self._blocked_nearby(node) or joined
        return True

    def _shutdown(self, node: Node) -> bool:
        others = [t for t in self._threads[id(node.process)] if t is not node and t.thread and not t.thread.native]
        node.targets = [other for other in others if other.thread and not other.thread.daemon]
        node.leads = [other for other in node.targets if other.frame] or node.targets
        return bool(node.targets) and all(other.thread and other.thread.daemon is False for other in node.targets)

    def _signal(self, node: Node) -> bool:
        assert node.thread and node.process
        call, process = node.thread.syscall, node.process
        shared = has(library_part(node.stack), "multiprocessing/synchronize.py") or (call and not call.private)
        node.targets, node.leads = self._siblings(node), self._blocked_nearby(node)
        if shared:
            others = (p for p in self._job.processes if p.host == process.host and p is not process)
            node.targets += self._whole(p for p in others if p.state != "exited")
            return False
        if self._pools(node):
            node.targets += self._whole(self._children(node))
        parent = self._job.find(process.host, process.parent)
        is_a_tool = parent is not None and parent.probed and not process.probed  # It may have an alarm that ends it.
        return call is not None and not is_a_tool

    def _pools(self, node: Node) -> bool:
        stacks = (thread.stack for thread in self._threads[id(node.process)])
        return any(has(stack, "multiprocessing/pool.py") or has(stack, "futures/process.py") for stack in stacks)

    def _blocked_nearby(self, node: Node) -> list[Node]:
        """Threads and pool workers in the user's code. One that merely polls is most often a monitor."""
        nearby = self._siblings(node)
        if self._pools(node):
            nearby += [thread for child in self._children(node) for thread in self._threads[id(child)]]
        nearby = [other for other in nearby if other.frame and not other.routine]
        workers = [t for t in nearby if t.process is not node.process or has(t.stack, "futures/thread.py")]
        return workers or [other for other in nearby if other.kind != "poll"]

    def _loader(self, node: Node) -> bool:
        children = self._children(node)
        descendants = children + [below for child in children for below in self._job.children(child)]
        workers = [t for child in descendants for t in self._threads[id(child)] if in_loader_worker(t.stack)]
        stopped = [child for child in self._children(node) if child.state == "stopped"]
        fetching = [t for t in workers if t.frame or not has(library_part(t.stack), "queues.py", "get")]
        if not fetching and not stopped:
            return self._anything_nearby(node)
        node.leads = fetching + self._whole(stopped)
        # The thread that pins memory may still have a batch to hand over.
        node.targets = node.leads + [t for t in self._siblings(node) if t.thread and t.thread.computes and not t.frame]
        return True

    def _child(self, node: Node) -> bool:
        assert node.process
        call = node.thread.syscall if node.thread else None
        named = self._job.find(node.process.host, call.pid) if call and call.kind == "child" else None
        node.targets = node.leads = self._whole([named] if named else self._children(node))
        return bool(node.targets) and all(target.kind != "exited" for target in node.targets)

    def _file_lock(self, node: Node) -> bool:
        assert node.process and node.thread and node.thread.syscall
        holder = self._job.find(node.process.host, node.thread.syscall.pid)
        if holder is None or holder.state == "exited":
            return self._anything_nearby(node)
        node.targets = node.leads = self._whole([holder])
        return True

    def _pipe(self, node: Node) -> bool:
        assert node.process and node.thread
        call, host = node.thread.syscall, node.process.host
        if call is None:
            return self._anything_nearby(node)
        own = [file for file in node.process.files if file.name in call.files]
        writes = call.kind == "write" or (call.kind == "poll" and not any(file.reads for file in own))
        ends = [pair for name in call.files for pair in self._open_files.get((host, name), ())]
        others = {id(p): p for p, file in ends if (file.reads if writes else file.writes)}
        node.targets = self._whole(others.values())
        near = [t for t in node.targets if t.rank == node.rank and t.process is not node.process]
        below = [t for t in near if t.process and t.process.parent == node.process.pid]
        node.leads = below or near or [t for t in node.targets if len(others) == 1]
        # What the top process was given at its start may have other ends, outside the job.
        inherited = any(self._job.find(host, p.parent) is None and file.fd <= 2 for p, file in ends)
        return bool(others) and not inherited and all(name.startswith("pipe:") for name in call.files)

    def _socket(self, node: Node) -> bool:
        assert node.process and node.thread
        names = node.thread.syscall.files if node.thread.syscall else ()
        peers = [file.peer for file in node.process.files if file.name in names and file.peer]
        others = {id(p): p for peer in peers for p, _ in self._open_files.get((node.process.host, peer), ())}
        self._anything_nearby(node)
        node.targets += self._whole(others.values())
        near = [t for t in self._whole(others.values()) if t.rank == node.rank and t.process is not node.process]
        node.leads = [t for t in near if t.process and any(own_frame(thread.stack) for thread in t.process.threads)]
        return False

    @functools.cached_property
    def _open_files(self) -> dict[tuple[str | None, str], list[tuple[Process, OpenFile]]]:
        index: dict[tuple[str | None, str], list[tuple[Process, OpenFile]]] = {}
        for process in self._job.processes:
            for file in process.files:
                index.setdefault((process.host, file.name), []).append((process, file))
        return index


def _holds(thread: Thread, lock: Lock) -> bool:
    return thread.ident == lock.owner if lock.owner else any(held.key == lock.key for held in thread.holds)


RULES: dict[WaitKind, Callable[[Linker, Node], bool]] = {
    **{"lock": Linker._lock, "join": Linker._join, "signal": Linker._signal, "shutdown": Linker._shutdown},
    **{"loader": Linker._loader, "child": Linker._child, "pipe": Linker._pipe, "socket": Linker._socket},
    **{"store": Linker._store, "file_lock": Linker._file_lock, "gil": Linker._gil, "native": Linker._native},
    **dict.fromkeys(("disk", "prompt", "poll", "device", "unknown"), Linker._anything_nearby),
    "running": lambda linker, node: False,
}
"""Each sets a node's edges, and says whether they are all that could end its wait. Collectives have their own."""
