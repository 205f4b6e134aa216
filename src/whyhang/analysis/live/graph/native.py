"""The edges of a thread that waits in native code, or for the GIL. Each rule is an `EdgeRule` of `links.py`."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.unexplained import link_to_anything
from whyhang.knowledge import waits
from whyhang.knowledge.native_frames import loads_a_library
from whyhang.knowledge.stacks import in_backward, own_code
from whyhang.knowledge.torch_frames import is_autograd_thread


def link_native(around: Surroundings, node: Node) -> bool:
    """Link a thread in native code to anything nearby, with leads where its variety says who should answer."""
    if node.wait.endless:  # A native pool's thread, which only its own process can wake.
        return True
    link_to_anything(around, node)
    if in_backward(node.stack):  # On a GPU, and before torch 1.6, the pass runs on a thread of autograd's.
        node.leads = [other for other in around.siblings(node) if is_autograd_thread(other.stack)]
    if node.wait.type is waits.LOADER_LOCK:
        node.leads = [other for other in around.siblings(node) if _holds_the_loader_lock(other)]
    elif node.wait.type is waits.TORCH_FUTURE:
        node.leads = around.likely_wakers(node)
    elif node.wait.type is waits.PEERS:
        _link_to_peers(around, node)
    return False


def _holds_the_loader_lock(node: Node) -> bool:
    is_loading = node.thread is not None and loads_a_library(node.thread.native_stack)
    return is_loading and node.wait.type is not waits.LOADER_LOCK


def _link_to_peers(around: Surroundings, node: Node) -> None:
    """Link a collective to the other members of its group, where none has said which rank it is.

    Their connections show that they are one group. The leads are those that are not in the same call.
    """
    assert node.process
    connected = around.other_ends(node, [file.name for file in node.process.files])
    peers = [process for process in connected if process.communicates and process is not node.process]
    node.targets.extend(around.process_nodes(peers))
    node.leads = []
    for peer in peers:
        for other in around.threads(peer):
            if other.thread is peer.trainer and not _is_in_the_same_call(other, node):
                node.leads.append(other)


def _is_in_the_same_call(one: Node, other: Node) -> bool:
    return one.wait == other.wait and own_code(one.stack) == own_code(other.stack)


def link_gil(around: Surroundings, node: Node) -> bool:
    """Link a thread that wants the GIL to the one that holds it."""
    node.point_at([other for other in around.siblings(node) if other.thread and other.thread.holds_gil])
    return False
