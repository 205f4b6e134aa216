"""Which thread of a rank would issue the operation that its peers wait for."""

import functools

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.resting import is_at_a_request
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge.stacks import own_code
from whyhang.model import Kind, Process, WaitFlag


class Issuers:
    """The node to wait for in each rank. A rank that nobody saw gets one node of its own."""

    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self._unseen: dict[int, Node] = {}

    def of(self, rank: int, group: str | None, like: Node | None = None) -> Node:
        """Return the node that would issue a rank's next operation on a group. `like` has issued its own part of it."""
        process = self._around.job.ranks.get(rank)
        if process is None:
            if rank not in self._unseen:
                self._unseen[rank] = Node(Kind.UNSEEN, rank=rank, targets=self._outside_ranks)
            return self._unseen[rank]
        trainer = self.trainer(process)
        counterpart = self._counterpart(like, trainer) if like else None
        issuer = counterpart or self._by_history(process, group, trainer)
        return self._handler_beside(issuer) or issuer

    def trainer(self, process: Process) -> Node:
        """Return the node of the thread that trains, or else of the whole process."""
        trainer = process.trainer
        for node in self._around.threads(process):
            if node.thread is trainer:
                return node
        return self._around.process_node(process)

    def _handler_beside(self, issuer: Node) -> Node | None:
        """Return what is at a request, if `issuer` only runs its server. One that queues for a lock comes last."""
        if not issuer.has(WaitFlag.LISTENS) and issuer.kind is not Kind.EVENT_LOOP:
            return None
        parts = (*self._around.threads(issuer.process), *self._around.tasks(issuer.process))
        handlers = [node for node in parts if node.frame and is_at_a_request(node)]
        return min(handlers, key=lambda handler: handler.kind is Kind.LOCK, default=None)

    def _counterpart(self, like: Node, trainer: Node) -> Node | None:
        """Return the one thread beside `trainer` that was started on the same function as the side thread `like`."""
        if like.process is None or like.thread is like.process.trainer:
            return None
        function = _started_on(like)
        if function is None:
            return None
        threads = self._around.threads(trainer.process)
        found = [thread for thread in threads if thread is not trainer and _started_on(thread) == function]
        return found[0] if len(found) == 1 else None

    def _by_history(self, process: Process, group: str | None, trainer: Node) -> Node:
        """Return the trainer, unless only another thread in the user's code has issued operations on the group."""
        if process.history is None or not group or len(process.threads) <= 1:
            return trainer
        log = process.history.group(group)
        if log is None or (trainer.thread and trainer.thread.ident in log.threads):
            return trainer
        for node in self._around.threads(process):
            if node.thread and node.thread.ident in log.threads and node.frame:
                return node
        return trainer

    @functools.cached_property
    def _outside_ranks(self) -> list[Node]:
        """The processes that belong to no rank. Any may be a rank that has not said so yet, or about to start one."""
        job = self._around.job
        outside = [process for process in job.processes if process.state == "alive" and job.rank_of(process) is None]
        return self._around.process_nodes(outside)


def _started_on(node: Node) -> tuple[str, str] | None:
    """Return the file and the name of the user's function that a thread was started on."""
    frames = own_code(node.stack)
    return (frames[-1].file, frames[-1].function) if frames else None
