"""What is around a waiting thread or task. The rules for edges choose from this."""

import functools
from collections.abc import Iterable

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.proofs import may_serve
from whyhang.analysis.live.states import JobView
from whyhang.knowledge import syntax
from whyhang.knowledge.programs import is_a_fork_server, is_a_helper, is_a_ray_daemon, is_a_ray_worker, is_a_raylet
from whyhang.knowledge.stacks import has, library_part
from whyhang.model import OpenFile, Process


class Surroundings:
    def __init__(self, job: JobView) -> None:
        self.job = job
        self._wholes: dict[int, Node] = {}
        self._threads: dict[int, list[Node]] = {}
        self._tasks: dict[int, list[Node]] = {}
        for process in job.processes:
            whole, parts = job.states_of(process)
            self._wholes[id(process)] = Node.of(whole)
            self._threads[id(process)] = [Node.of(part) for part in parts if not part.is_a_task]
            self._tasks[id(process)] = [Node.of(part) for part in parts if part.is_a_task]

    def threads(self, process: Process | None) -> list[Node]:
        return self._threads[id(process)]

    def tasks(self, process: Process | None) -> list[Node]:
        return self._tasks[id(process)]

    def whole(self, processes: Iterable[Process | None]) -> list[Node]:
        return [self._wholes[id(process)] for process in processes]

    def siblings(self, node: Node) -> list[Node]:
        return [other for other in self.threads(node.process) if other is not node and may_serve(other, node)]

    def children(self, node: Node) -> list[Process]:
        """Ray's workers count as those of the driver that started Ray, and a fork server's as those of its client."""
        own = self.job.children(node.process) if node.process else []
        children = [p for child in own for p in (self.job.children(child) if is_a_fork_server(child) else [child])]
        workers = (
            p for child in children if is_a_raylet(child) for p in self.job.children(child) if is_a_ray_worker(p)
        )
        found = [child for child in (*children, *workers) if not is_a_helper(child)]
        if has(library_part(node.stack), "ray/_private/worker.py", "init"):
            found = self.ray_processes
        return [child for child in found if child.state != "exited"]

    def by_ident(self, node: Node, idents: Iterable[int | None]) -> list[Node]:
        """Of the threads and tasks of its process."""
        wanted, parts = set(idents), (*self.threads(node.process), *self.tasks(node.process))
        return [other for other in parts if other.thread and other.thread.ident in wanted and other is not node]

    def future_owners(self, node: Node) -> list[Node]:
        """Of several, not those that only tick."""
        found = self.by_ident(node, node.thread.future_owners if node.thread else ())
        return [other for other in found if not other.routine] or found

    def in_own_code(self, process: Process | None) -> list[Node]:
        """Its threads and tasks that are in the user's code, and do more than tick. Tasks stand for their loop."""
        loops = {task.thread.loop for task in self.tasks(process) if task.thread}
        threads = (node for node in self.threads(process) if not (node.thread and node.thread.ident in loops))
        return [node for node in (*threads, *self.tasks(process)) if node.frame and not node.routine]

    def anything(self, node: Node) -> bool:
        """Nothing says what would end this wait, so work by any thread or child counts, but none is blamed."""
        node.targets = self.siblings(node) + self.whole(self.children(node))
        if node.frame is None and node.process and node.process.rank is None and node.kind == "poll":
            node.leads = [] if node.is_a_task else self.whole(self.children(node))  # A launcher.
        source = self.job.source(node.frame)
        lines = [block.text for block in (*source.blocks, *source.bypasses, *source.later_breaks)]
        if any(syntax.calls(line, "is_alive") for line in lines):
            node.polled = node.targets
        elif any(map(syntax.polls_a_child, lines)) or has(library_part(node.stack), "subprocess.py"):
            node.polled = self.whole(self.children(node))
        elif node.is_a_task and not node.routine:
            node.polled = self.tasks(node.process)
        return False

    def has_pools(self, node: Node) -> bool:
        stacks = (thread.stack for thread in self.threads(node.process))
        return any(has(stack, "multiprocessing/pool.py") or has(stack, "futures/process.py") for stack in stacks)

    def blocked(self, node: Node) -> list[Node]:
        """Threads, tasks and pool workers in the user's code. One that merely polls is most often a monitor."""
        nearby = [other for other in self.in_own_code(node.process) if other is not node and may_serve(other, node)]
        if self.has_pools(node):
            nearby += [thread for child in self.children(node) for thread in self.in_own_code(child)]
        workers = [t for t in nearby if t.process is not node.process or has(t.stack, "futures/thread.py")]
        return workers or [other for other in nearby if other.kind != "poll"]

    def other_ends(self, node: Node, names: Iterable[str]) -> list[Process]:
        """The processes that have the other ends of those of its sockets."""
        assert node.process
        wanted, host = set(names), node.process.host
        peers = [file.peer for file in node.process.files if file.name in wanted and file.peer]
        return list({id(p): p for peer in peers for p, _ in self.open_files.get((host, peer), ())}.values())

    @functools.cached_property
    def ray_workers(self) -> list[Process]:
        return [process for process in self.job.processes if process.state != "exited" and is_a_ray_worker(process)]

    @functools.cached_property
    def ray_processes(self) -> list[Process]:
        """Ray's daemons, and all that they have started."""
        return [p for p in self.job.processes if any(map(is_a_ray_daemon, self.job.ancestry(p)))]

    @functools.cached_property
    def open_files(self) -> dict[tuple[str | None, str], list[tuple[Process, OpenFile]]]:
        index: dict[tuple[str | None, str], list[tuple[Process, OpenFile]]] = {}
        for process in self.job.processes:
            for file in process.files:
                index.setdefault((process.host, file.name), []).append((process, file))
        return index
