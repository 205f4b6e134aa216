"""The edges of a wait of which nothing says what would end it."""

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.knowledge import syntax
from whyhang.knowledge.python_frames import in_subprocess
from whyhang.knowledge.stacks import library_part
from whyhang.model import Kind


def link_to_anything(around: Surroundings, node: Node) -> bool:
    """Let work by any thread or child count towards the wait, but blame none of them."""
    children = around.child_nodes(node)
    node.targets = around.siblings(node) + children
    if _polls_like_a_launcher(node):
        node.leads = children
    source = around.job.source(node.frame)
    blocks = (*source.blocks, *source.bypasses, *source.later_breaks)
    if any(syntax.checks_is_alive(block) for block in blocks):
        node.watched = node.targets  # The same list, so targets that the caller appends are watched too.
    elif any(syntax.checks_a_child(block) for block in blocks) or in_subprocess(library_part(node.stack)):
        node.watched = children
    elif node.is_a_task and not node.routine:
        node.watched = around.tasks(node.process)
    return False


def _polls_like_a_launcher(node: Node) -> bool:
    """Whether a thread polls, with none of the user's code on its stack, in a process that is no rank."""
    if node.kind is not Kind.POLL or node.is_a_task or node.frame:
        return False
    return node.process is not None and node.process.rank is None
