"""What each thread and rank is doing, whatever the evidence came from."""

from whyhang.analysis.states.collectives import signature
from whyhang.analysis.states.frontier import ROOTED
from whyhang.analysis.states.log import FailureSignal, Log, ranks_of
from whyhang.analysis.states.scene import Scene

__all__ = ["ROOTED", "FailureSignal", "Log", "Scene", "ranks_of", "signature"]
