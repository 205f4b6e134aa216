"""Who waits for whom, and the root causes that the waits lead to."""

from whyhang.analysis.live.graph.build import Graph
from whyhang.analysis.live.graph.nodes import Node, Operation
from whyhang.analysis.live.graph.root_causes import RootCause

__all__ = ["Graph", "Node", "Operation", "RootCause"]
