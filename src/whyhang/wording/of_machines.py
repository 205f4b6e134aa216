"""The repairs of a GPU, which are declared in `knowledge/faults.py`."""

from whyhang.knowledge.faults import REPAIRS

__all__ = ["REPAIRS"]
