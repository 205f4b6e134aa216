"""The edges of torch's RPC: from a caller to the function that another worker runs, and from `shutdown` to the rest.

They are never complete: a call can time out, and which thread has which call is not seen.
"""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge import waits
from whyhang.knowledge.server_frames import names_the_handler
from whyhang.knowledge.stacks import own_code
from whyhang.knowledge.torch_frames import serves_an_rpc
from whyhang.model import Kind, WaitFlag

_CALLERS_LINES = 2
"""How many of a caller's frames may name the function. The innermost is often a helper that is given it."""


def link_rpc(around: Surroundings, node: Node) -> bool:
    """Link a wait in torch's RPC to all other workers, with the leads that its variety gives."""
    link_to_anything(around, node)
    workers = [worker for worker in around.rpc_workers if worker.process is not node.process]
    node.targets.extend(workers)
    if node.wait.type is waits.RPC_WORKERS:
        node.leads = _not_arrived(around, workers)
    else:
        node.leads = _callees(around, node)
    if not node.leads and node.wait.type is waits.RPC_FUTURE:
        node.leads = [other for other in around.likely_wakers(node) if other.kind is not Kind.RPC]
    if not node.leads:
        node.leads = [worker for worker in workers if worker.kind is Kind.STOPPED]
    node.targets.extend(around.unseen_ranks)
    node.leads = node.leads or around.unseen_ranks or around.trainers_yet_to_call(node)
    return False


def _not_arrived(around: Surroundings, workers: list[Node]) -> list[Node]:
    """Return the workers that are not in one of RPC's own barriers."""
    absent = []
    for worker in workers:
        threads = around.threads(worker.process)
        if not any(thread.kind is Kind.RPC and thread.has(WaitFlag.LISTENS) for thread in threads):
            absent.append(worker)
    return absent


def _callees(around: Surroundings, caller: Node) -> list[Node]:
    """Return the handlers that may have a caller's call: those that its line names, or else all."""
    handlers = [handler for handler in around.rpc_handlers if handler.frame != caller.frame]
    lines = [around.job.source(frame).text for frame in own_code(caller.stack)[:_CALLERS_LINES]]
    named = [handler for handler in handlers if any(names_the_handler(line, handler.stack) for line in lines)]
    if named:
        return named
    if serves_an_rpc(caller.stack):
        # Trainers are often started by an RPC. Those that wait for one server do not wait for each other.
        handlers = [handler for handler in handlers if handler.kind is not Kind.RPC]
    elsewhere = [handler for handler in handlers if handler.process is not caller.process]
    return [*(elsewhere or handlers), *around.unseen_ranks] if handlers else []
