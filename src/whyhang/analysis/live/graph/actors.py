"""The edges of Ray: from `ray.get` to the worker that owes the result, and from an idle worker to the driver.

None is closed, since Ray can restart an actor or bring a call from anywhere.
"""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge.programs import is_a_helper, is_a_ray_worker, is_a_raylet
from whyhang.model import Process

_STARTING_S = 30.0


def actor(near: Surroundings, node: Node) -> bool:
    assert node.thread
    asked, others = node.thread.actors, [worker for worker in near.ray_workers if worker is not node.process]
    future_owners = [worker for worker in others if (worker.actor or "") in asked]
    # An idle actor may not have been given its call yet, because that waits for another's result.
    node.leads = [part for worker in future_owners for part in _serving(near, worker)] or busy_workers(near, node)
    # Or Ray is still starting, or installing a runtime environment. Later on, its daemons only keep house.
    starting = (p for p in near.ray_processes if not is_a_helper(p) or (p.age_s or 0) < _STARTING_S)
    needed = [lead.process for lead in node.leads] or [p for p in (*others, *starting) if p is not node.process]
    node.targets = list(dict.fromkeys([*node.leads, *near.whole(needed)]))
    if not node.leads and not _sees_the_cluster(near):
        node.targets = node.leads = [Node("unseen")]
    return False


def idle_actor(near: Surroundings, node: Node) -> bool:
    """Its main thread also rests there while other threads, or a loop, run its methods."""
    assert node.process
    node.leads = _serving(near, node.process)
    if node.leads:
        node.targets = [*node.leads, *near.siblings(node)]
    elif node.process.rank is not None or node.process.step:  # Nobody needs the others to be called.
        drivers = [process for process in near.job.processes if _is_a_driver(process)]
        node.targets = node.leads = near.whole(drivers) or [Node("unseen")]
    return False


def busy_workers(near: Surroundings, node: Node) -> list[Node]:
    return [part for worker in near.ray_workers if worker is not node.process for part in _serving(near, worker)]


def _serving(near: Surroundings, worker: Process) -> list[Node]:
    """The threads and tasks that are in a call. Ray runs a plain one on the main thread."""
    main = [part for part in near.threads(worker) if part.thread and part.thread.main and part.kind != "idle_actor"]
    return main or [part for part in near.in_own_code(worker) if not (part.thread and part.thread.origin)]


def _is_a_driver(process: Process) -> bool:
    stacks = (thread.stack for thread in process.threads)
    uses_ray = "ray" in process.versions or any("ray/_private/" in frame.file for stack in stacks for frame in stack)
    return uses_ray and process.state != "exited" and not is_a_ray_worker(process) and not is_a_helper(process)


def _sees_the_cluster(near: Surroundings) -> bool:
    """One that the driver has started for itself has no other nodes."""
    parents = (near.job.find(p.host, p.parent) for p in near.job.processes if is_a_raylet(p))
    return any(parent and _is_a_driver(parent) for parent in parents)
