"""Who slows down a job that advances: `lateness` says which ranks, and `places` where."""

from whyhang.analysis.stragglers.lateness import compare

__all__ = ["compare"]
