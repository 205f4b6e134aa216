"""What each thread and rank is doing, whatever the evidence came from."""

from whyhang.analysis.states.collectives import signature
from whyhang.analysis.states.frontier import ROOTED
from whyhang.analysis.states.job_view import JobView
from whyhang.analysis.states.log import FailureSignal, Log, ranks_of

__all__ = ["ROOTED", "FailureSignal", "JobView", "Log", "ranks_of", "signature"]
