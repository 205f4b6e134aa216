"""The edges of Ray: from `ray.get` to the worker that owes the result, and from an idle worker to the driver.

Each rule is an `EdgeRule` of `links.py`. None knows all its edges, since Ray can restart an actor or bring a call from
anywhere.
"""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge.programs import is_a_helper, is_a_ray_worker, is_a_raylet, uses_ray
from whyhang.model import Kind, Process

_STARTING_S = 30.0
"""Ray's daemons count as starting up until they are this old. Later on, they only do housekeeping."""


def link_actor_call(around: Surroundings, node: Node) -> bool:
    """Link a wait for the result of a Ray call to the workers that were asked, or else to any that is busy."""
    assert node.thread
    workers = _other_workers(around, node)
    asked = [worker for worker in workers if (worker.actor or "") in node.thread.actors]
    serving = [part for worker in asked for part in _serving(around, worker)]
    # An idle actor may not have been given its call yet, because that waits for another's result.
    node.leads = serving or busy_workers(around, node)
    if node.leads:
        processes = around.process_nodes(lead.process for lead in node.leads)
    elif _sees_the_cluster(around):
        # Ray may still be starting, or installing a runtime environment.
        starting = [process for process in around.ray_processes if _may_bring_up_workers(process)]
        processes = around.process_nodes(other for other in (*workers, *starting) if other is not node.process)
    else:
        node.point_at([Node(Kind.UNSEEN)])
        return False
    node.targets = list(dict.fromkeys([*node.leads, *processes]))
    return False


def link_idle_actor(around: Surroundings, node: Node) -> bool:
    """Link an idle worker to the driver, or to its own threads and tasks if those are running its methods."""
    assert node.process
    node.leads = _serving(around, node.process)
    if node.leads:
        node.targets = [*node.leads, *around.siblings(node)]
    elif node.process.rank is not None or node.process.step:  # Nobody needs the others to be called.
        drivers = around.process_nodes(process for process in around.job.processes if _is_a_driver(process))
        node.point_at(drivers or [Node(Kind.UNSEEN)])
    return False


def busy_workers(around: Surroundings, node: Node) -> list[Node]:
    """Return the threads and tasks that are in a call, in all of Ray's workers but the node's own."""
    return [part for worker in _other_workers(around, node) for part in _serving(around, worker)]


def _other_workers(around: Surroundings, node: Node) -> list[Process]:
    return [worker for worker in around.ray_workers if worker is not node.process]


def _serving(around: Surroundings, worker: Process) -> list[Node]:
    """Return a worker's threads and tasks that are in a call. Ray runs a plain one on the main thread."""
    main = [part for part in around.threads(worker) if part.is_main_thread and part.kind is not Kind.IDLE_ACTOR]
    return main or [part for part in around.in_own_code(worker) if not (part.thread and part.thread.origin)]


def _may_bring_up_workers(process: Process) -> bool:
    return not is_a_helper(process) or (process.age_s or 0) < _STARTING_S


def _is_a_driver(process: Process) -> bool:
    if process.state == "exited" or not uses_ray(process):
        return False
    return not is_a_ray_worker(process) and not is_a_helper(process)


def _sees_the_cluster(around: Surroundings) -> bool:
    """Whether a driver has started Ray for itself, so that the cluster has no other nodes."""
    for raylet in filter(is_a_raylet, around.job.processes):
        parent = around.job.find(raylet.host, raylet.parent)
        if parent and _is_a_driver(parent):
            return True
    return False
