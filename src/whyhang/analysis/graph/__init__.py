"""Who waits for whom, and what lies at the bottom."""

from whyhang.analysis.graph.bottoms import Bottom
from whyhang.analysis.graph.build import Graph
from whyhang.analysis.graph.nodes import Node, Operation

__all__ = ["Bottom", "Graph", "Node", "Operation"]
