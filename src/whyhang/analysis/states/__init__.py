"""What each thread and rank is doing, whatever the evidence came from."""

from whyhang.analysis.states.collectives import signature
from whyhang.analysis.states.frontier import ROOTED
from whyhang.analysis.states.log import Log, Sign, ranks_of
from whyhang.analysis.states.scene import Scene

__all__ = ["ROOTED", "Log", "Scene", "Sign", "ranks_of", "signature"]
