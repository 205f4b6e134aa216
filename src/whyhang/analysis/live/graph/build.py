"""The wait graph of a job: who waits for whom."""

import functools
from collections.abc import Iterable

from whyhang.analysis.live.graph.links import link_task, link_thread, link_whole
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.operations import link_operations
from whyhang.analysis.live.graph.proofs import deadlocked_among, has_loose_operations
from whyhang.analysis.live.graph.root_causes import RootCause, reachable, root_causes_under
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.work import Work
from whyhang.analysis.live.states import JobView
from whyhang.analysis.postmortem.aftermath import origins
from whyhang.analysis.stillness import Worker, workers_in
from whyhang.knowledge.stacks import is_launcher, own_code
from whyhang.model import Process
from whyhang.model.states import RENDEZVOUS


class Graph:
    def __init__(self, job: JobView) -> None:
        self.job = job
        self._unseen: dict[int, Node] = {}
        self._near = near = Surroundings(job)
        nodes = [node for process in job.processes for node in near.threads(process)]
        for node in nodes:
            if node.position is None:
                link_thread(near, node)
        for node in (task for process in job.processes for task in near.tasks(process)):
            link_task(near, node)
        for node in near.whole(job.processes):
            link_whole(near, node)
        self.operations = link_operations(job, (node for node in nodes if node.position), self.issuer)
        for node in self.operations:
            if node.operation and not node.operation.rivals and job.evidence_source.live:
                node.stand_ins = [near.whole([t.process])[0] if t.position else t for t in node.targets]
                if any(has_loose_operations(near.threads(t.process)) for t in node.targets if t.position):
                    node.certain = node.certain and any(target.kind == "exited" for target in node.targets)
        self.starts = self._find_starts()

    def issuer(self, rank: int, group: str | None = None, like: Node | None = None) -> Node:
        """The thread that would issue a rank's next operation. `like` has issued its own half of it."""
        process = self.job.ranks.get(rank)
        if process is None:
            if rank not in self._unseen:
                self._unseen[rank] = Node("unseen", rank=rank, targets=self._outside_ranks)
            return self._unseen[rank]
        trainer, threads = self.trainer(process), self._near.threads(process)
        if like and like.process and like.thread is not like.process.trainer and (task := _task_of(like)):
            twins = [thread for thread in threads if thread is not trainer and _task_of(thread) == task]
            if len(twins) == 1:
                return twins[0]
        log = process.history.group(group) if process.history and group and len(process.threads) > 1 else None
        if log is None or (trainer.thread and trainer.thread.ident in log.threads):
            return trainer
        return next((t for t in threads if t.thread and t.thread.ident in log.threads and t.frame), trainer)

    def trainer(self, process: Process) -> Node:
        thread = process.trainer
        return next((t for t in self._near.threads(process) if t.thread is thread), *self._near.whole([process]))

    @functools.cached_property
    def _outside_ranks(self) -> list[Node]:
        """Any of these may be a rank that has not said so yet, or about to start one."""
        outside = (p for p in self.job.processes if p.state == "alive" and self.job.rank_of(p) is None)
        return self._near.whole(outside)

    def _find_starts(self) -> list[Node]:
        job = self.job
        ranks = [self.trainer(process) for process in job.ranks.values()]
        if not job.evidence_source.live:
            waiting = [node for node in ranks if node.position]
            if any(node.position and node.position.on_device for node in waiting):
                # Hosts run ahead of their devices, so one that lags with an empty queue is stuck, awaited yet or not.
                resting = ((n, n.process.history) for n in ranks if n.process and not n.position and n.process.uses_gpu)
                waiting += [node for node, history in resting if history and job.frontier.is_behind(history)]
            dumped = (p for p in job.processes if p.threads and (p.rank is not None or not ranks))
            return waiting or list(map(self.trainer, dumped))
        if living := [node for node in ranks if node.kind != "exited"]:
            return living
        alive = [process for process in job.processes if process.state != "exited"]
        tops = [p for p in alive if (job.find(p.host, p.parent) or Process(state="exited")).state == "exited"]
        training = [process for process in alive if process.step is not None or process.communicates]
        return [self.trainer(process) for process in training or tops]

    @functools.cached_property
    def involved(self) -> list[Node]:
        """Whatever the job may be waiting for."""
        return reachable(self.starts, lambda node: node.needs)

    @functools.cached_property
    def considered(self) -> list[Node]:
        """Whatever a proof has to account for."""
        above = (whole for root in self.starts if not root.position for whole in self._overseers(root))
        return reachable([*self.starts, *above], lambda node: node.enders)

    def _overseers(self, node: Node) -> list[Node]:
        """The processes above it that may end it and go on, as a launcher does not."""
        above = list(self.job.ancestry(node.process))[1:] if node.process else []
        living = (p for p in above if p.state != "exited" and not (p.main_thread and is_launcher(p.main_thread.stack)))
        return self._near.whole(living)

    @functools.cached_property
    def root_causes(self) -> list[RootCause]:
        """Of the waits that are going on."""
        deadlocked = deadlocked_among(self.considered)
        root_causes = root_causes_under(self.starts, deadlocked)
        for root_cause in root_causes:
            if (
                root_cause.proven and not root_cause.waiters
            ):  # Nobody is seen to need it, so it may be left to be ended.
                root_cause.proven = deadlocked.issuperset(self._overseers(root_cause.path[0]))
        return root_causes

    @functools.cached_property
    def origins(self) -> list[RootCause]:
        """Of a job that is over, the deepest first."""
        return origins(self.job, self.root_causes, is_over=True)

    def never_started(self, root_cause: RootCause) -> bool:
        """A rank is absent, and not just unseen, only if it would have to be on a machine that we see."""
        evidence = self.job.evidence
        sees_every_node = evidence.node_count is not None and len(evidence.peers or ()) + 1 >= evidence.node_count
        meeting = (n.process for n in root_cause.waiters if n.position and n.position.call.op in RENDEZVOUS)
        meetings = (process.rendezvous for process in meeting if process and process.rendezvous)
        return any(not meeting.joined and (meeting.local or sees_every_node) for meeting in meetings)

    @functools.cached_property
    def workers(self) -> list[Worker]:
        """Of the whole job, whether or not anything waits for them."""
        return workers_in(self.job)

    @functools.cached_property
    def _work(self) -> Work:
        return Work(self.job, self.starts, self.involved)

    def idle_for(self, nodes: Iterable[Node] | None = None) -> float | None:
        """The time since anything that the job waits for last worked. None where there is no telling."""
        below = self.involved if nodes is None else reachable(nodes, lambda node: node.needs)
        return min((idle for node in below if (idle := self._work.idle_for(node)) is not None), default=None)

    def busiest_below(self, node: Node) -> Node:
        """Of a thread and whatever could end its wait, the one that worked last."""
        below = reachable([node], lambda other: other.targets if other.kind != "collective" else ())
        idle = {other: own for other in below if other.thread and (own := self._work.idle_for(other)) is not None}
        return min(idle, key=lambda other: (idle[other], not other.frame, other.kind == "event_loop"), default=node)


def _task_of(node: Node) -> tuple[str, str] | None:
    """The user's function that a thread was started on."""
    return next(((frame.file, frame.function) for frame in own_code(node.stack)[-1:]), None)
