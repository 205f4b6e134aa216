"""Who waits for whom, and what lies at the bottom."""

from whyhang.analysis.graph.build import Graph
from whyhang.analysis.graph.nodes import Node, Operation
from whyhang.analysis.graph.root_causes import RootCause

__all__ = ["Graph", "Node", "Operation", "RootCause"]
