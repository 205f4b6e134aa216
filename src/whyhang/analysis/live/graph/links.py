"""Which rule gives each kind of wait its edges, and what holds for all of them."""

from collections.abc import Callable

from whyhang.analysis.live.graph import actors, servers, tasks, threads
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.proofs import has_loose_operations, is_exposed
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.states.threads import idle_for
from whyhang.knowledge.stacks import awaits_orders, is_housekeeping
from whyhang.model.process import SETTLED_S

RULES: dict[str, Callable[[Surroundings, Node], bool]] = {
    **{"lock": threads.lock, "join": threads.join, "signal": threads.signal, "shutdown": threads.shutdown},
    **{"loader": threads.loader, "child": threads.child, "pipe": threads.pipe, "socket": servers.socket},
    **{"store": threads.store, "file_lock": threads.file_lock, "gil": threads.gil, "native": threads.native},
    **{"event_loop": tasks.event_loop, "awaits": tasks.awaits, "actor": actors.actor, "idle_actor": actors.idle_actor},
    **dict.fromkeys(("disk", "prompt", "poll", "device", "unknown"), Surroundings.anything),
    "running": lambda near, node: False,
}
"""Each sets a node's edges, and says whether they are all that could end its wait. Collectives have their own."""


def link_thread(near: Surroundings, node: Node) -> None:
    complete = RULES[node.wait.kind](near, node)
    idle = idle_for(node.thread) if node.thread else None
    node.certain = complete and node.wait.endless and (idle or 0) >= SETTLED_S and not is_exposed(node)
    node.certain = node.certain and not has_loose_operations(near.threads(node.process))
    if node.certain:
        node.others = [*near.siblings(node), *near.whole(near.children(node))]


def link_task(near: Surroundings, node: Node) -> None:
    """After its loop. It can move only if that wakes."""
    assert node.thread
    RULES[node.wait.kind](near, node)
    loops = near.by_ident(node, [node.thread.loop])
    node.targets, node.certain = [*node.targets, *loops], all(loop.certain for loop in loops)


def link_whole(near: Surroundings, node: Node) -> None:
    """A process can act if any of its threads can."""
    process = node.process
    assert process
    own = [thread for thread in near.threads(process) if not is_housekeeping(thread.stack)]
    node.targets = [thread for thread in own if not awaits_orders(thread.stack)]
    node.leads = [thread for thread in node.targets if thread.thread and thread.thread.main] or node.targets[:1]
    is_seen = bool(own) and (not process.python or any(thread.stack for thread in process.threads))
    node.certain = is_seen or (node.kind == "exited" and process.rank is not None and not process.replaceable)
