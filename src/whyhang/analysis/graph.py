"""The wait graph: who waits for whom, what can never move, and what lies at the bottom."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable

import networkx

from whyhang.analysis.devices import is_computing
from whyhang.analysis.edges import Linker
from whyhang.analysis.job import Job, trainer_of
from whyhang.analysis.nodes import Node
from whyhang.analysis.operations import link_operations
from whyhang.analysis.positions import Positions
from whyhang.analysis.stacks import RENDEZVOUS
from whyhang.analysis.waits import Wait, idle_for, wait_of
from whyhang.model.process import Process

_MAX_BOTTOMS_TRACED = 32


@dataclasses.dataclass(eq=False)
class Bottom:
    """One node that waits for nothing we can follow, or a cycle."""

    nodes: list[Node]
    path: list[Node]
    """From the thread that trains for its rank, down to the first of `nodes`."""
    waiters: list[Node]
    """The threads, in collectives, that it holds up."""
    proven: bool

    @property
    def operations(self) -> list[Node]:
        return [node for node in self.nodes if node.operation]

    @property
    def threads(self) -> list[Node]:
        """Those that wait for something other than a collective."""
        return [node for node in self.nodes if node.thread and node.kind != "collective"]


class Graph:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._threads: dict[int, list[Node]] = {}
        self._wholes: dict[int, Node] = {}
        self._unseen: dict[int, Node] = {}
        positions, waits = Positions(job), []
        for process in job.processes:
            waits += self._add(process, positions)
        linker = Linker(job, self._threads, self._wholes)
        for node, wait in waits:
            if node.position is None:
                linker.link(node, wait)
        for whole in self._wholes.values():
            if whole.kind == "process":
                linker.link_whole(whole)
        self.operations = link_operations(job, (node for node, _ in waits if node.position), self.issuer)
        self.roots = self._find_roots()

    def _add(self, process: Process, positions: Positions) -> list[tuple[Node, Wait]]:
        rank = self.job.rank_of(process)
        whole = self._wholes[id(process)] = Node("process", process, rank=rank)
        self._threads[id(process)] = []
        if process.host in self.job.silent_hosts:
            whole.kind = "silent"
        elif self.job.evidence.source == "dumps" and process.history is None and not process.threads:
            whole.kind = "unseen"
        elif process.state in ("exited", "stopped") and (self.job.evidence.live or not _has_pending(process)):
            whole.kind, whole.thread = "exited" if process.state == "exited" else "stopped", trainer_of(process)
            whole.certain = whole.kind == "exited" and process.rank is not None and not process.replaceable
        else:
            waits = []
            for thread in process.threads or (None,):
                wait = wait_of(self.job, process, thread) if thread else Wait("unknown")
                position = positions.of(process, thread, wait)
                node = Node(
                    "collective" if position else wait.kind, process, thread, rank, wait.what, position=position
                )
                waits.append((node, wait))
            self._threads[id(process)] = [node for node, _ in waits]
            return waits
        return []

    def issuer(self, rank: int, group: str | None = None) -> Node:
        """The thread that would issue a rank's next operation."""
        process = self.job.ranks.get(rank)
        if process is None:
            if rank not in self._unseen:
                self._unseen[rank] = Node("unseen", rank=rank, targets=self._outside_ranks)
            return self._unseen[rank]
        trainer = self.trainer(process)
        log = process.history.group(group) if process.history and group and len(process.threads) > 1 else None
        if log is None or (trainer.thread and trainer.thread.ident in log.threads):
            return trainer
        threads = self._threads[id(process)]
        return next((t for t in threads if t.thread and t.thread.ident in log.threads and t.frame), trainer)

    def trainer(self, process: Process) -> Node:
        thread = trainer_of(process)
        return next((t for t in self._threads[id(process)] if t.thread is thread), self._wholes[id(process)])

    @functools.cached_property
    def _outside_ranks(self) -> list[Node]:
        """Any of these may be a rank that has not said so yet, or about to start one."""
        outside = (p for p in self.job.processes if p.state == "alive" and self.job.rank_of(p) is None)
        return [self._wholes[id(process)] for process in outside]

    def _find_roots(self) -> list[Node]:
        job = self.job
        ranks = [self.trainer(process) for process in job.ranks.values()]
        if not job.evidence.live:
            waiting = [node for node in ranks if node.position]
            if any(node.position and node.position.on_device for node in waiting):
                # Hosts run ahead of their devices, so one that lags with an empty queue is stuck, awaited yet or not.
                resting = ((n, n.process.history) for n in ranks if n.process and not n.position and n.process.uses_gpu)
                waiting += [node for node, history in resting if history and job.frontier.is_behind(history)]
            return waiting or [
                self.trainer(p) for p in job.processes if p.threads and (p.rank is not None or not ranks)
            ]
        if living := [node for node in ranks if node.kind != "exited"]:
            return living
        alive = [process for process in job.processes if process.state != "exited"]
        tops = [p for p in alive if (job.find(p.host, p.parent) or Process(state="exited")).state == "exited"]
        training = [process for process in alive if process.step is not None]
        return [self.trainer(process) for process in training or tops]

    def reachable(self, starts: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> list[Node]:
        found = dict.fromkeys(starts)
        queue = collections.deque(found)
        while queue:
            for other in edges(queue.popleft()):
                if other not in found:
                    found[other] = None
                    queue.append(other)
        return list(found)

    @functools.cached_property
    def involved(self) -> list[Node]:
        return self.reachable(self.roots, lambda node: node.targets)

    @functools.cached_property
    def doomed(self) -> set[Node]:
        """What is left after removing everything that can still advance."""
        doomed = {node for node in self.involved if node.certain}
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

    def idle_for(self, nodes: Iterable[Node] | None = None) -> float | None:
        """The time since anything that the job waits for last worked. None where there is no telling."""
        below = self.involved if nodes is None else self.reachable(nodes, lambda node: node.targets)
        return min((idle for node in below if (idle := self._idle(node)) is not None), default=None)

    def busiest_below(self, node: Node) -> Node:
        """Of a thread and whatever could end its wait, the one that worked last."""
        below = self.reachable([node], lambda other: other.targets if other.kind != "collective" else ())
        idle = {other: own for other in below if other.thread and (own := self._idle(other)) is not None}
        return min(idle, key=lambda other: (idle[other], not other.frame), default=node)

    def _idle(self, node: Node) -> float | None:
        position = node.operation.position if node.operation else node.position
        if node.kind == "store" or (position and position.call.op in RENDEZVOUS):  # These poll a store.
            return node.thread.activity.still_for_s if node.thread and node.thread.activity else None
        if node.operation and not node.targets:
            # Everyone is there, so bytes on the wire, or kernels ahead of it, are its work.
            queued = (w.process for w in node.operation.waiters if w.process and w.position and w.position.on_device)
            if any(is_computing(self.job, process) for process in queued):
                return 0  # A host may queue it long before its GPU gets there.
            threads = (t for waiter in node.operation.waiters if waiter.process for t in waiter.process.threads)
            moved = [thread.activity.moved_data_ago_s for thread in threads if thread.activity]
            moved += [waiter.process.gpu_worked_ago_s for waiter in node.operation.waiters if waiter.process]
            return min((ago for ago in moved if ago is not None), default=None)
        if node.kind == "silent" and node.process:
            return self.job.silent_hosts[node.process.host]
        if node.thread is None or node.kind == "exited":
            return None
        if node.kind == "prompt":
            return 0
        spinning = node.kind in ("collective", "device", "gil", "stopped")
        if not spinning and node.process and node.process.uses_gpu and is_computing(self.job, node.process):
            return 0
        idle = idle_for(node.thread, spinning=spinning)
        on_gpu = node.process.gpu_worked_ago_s if node.process and node.kind != "collective" else None
        return idle if idle is None or on_gpu is None else min(idle, on_gpu)

    @functools.cached_property
    def bottoms(self) -> list[Bottom]:
        followed = self.reachable(self.roots, lambda node: node.leads)
        graph: networkx.DiGraph[Node] = networkx.DiGraph()
        graph.add_nodes_from(followed)
        graph.add_edges_from((node, lead) for node in followed for lead in node.leads)
        order = {node: place for place, node in enumerate(followed)}
        found = [
            sorted(component, key=order.__getitem__)
            for component in networkx.strongly_connected_components(graph)
            # Members that disagree on an operation are at the bottom, whoever else is missing from it.
            if all(lead in component for node in component for lead in node.leads)
            or any(node.operation and node.operation.rivals for node in component)
        ]
        found.sort(key=lambda nodes: order[nodes[0]])
        return [self._trace(graph, nodes, everyone=place < _MAX_BOTTOMS_TRACED) for place, nodes in enumerate(found)]

    def _trace(self, graph: "networkx.DiGraph[Node]", nodes: list[Node], everyone: bool) -> Bottom:
        first = nodes[0]
        if everyone:
            above = self.reachable(nodes, graph.predecessors)
        else:
            above = [w for node in graph.predecessors(first) if node.operation for w in node.operation.waiters[:1]]
        path = [first]
        while path[0] not in self._root_set and len(path) < 32:
            parents = [node for node in graph.predecessors(path[0]) if node not in path and not node.operation]
            if not parents:
                break
            path.insert(0, next((node for node in parents if node in self._root_set), parents[0]))
        proven = all(node in self.doomed for node in path) and any(node in self.doomed for node in nodes)
        clashes = (node.operation for node in nodes if node.operation and node.operation.rivals)
        proven = proven or any(w in self.doomed and w in self._root_set for clash in clashes for w in clash.waiters)
        return Bottom(nodes, path, [node for node in above if node.kind == "collective"], proven)

    @functools.cached_property
    def _root_set(self) -> set[Node]:
        return set(self.roots)


def _has_pending(process: Process) -> bool:
    return process.history is not None and bool(process.history.pending)
