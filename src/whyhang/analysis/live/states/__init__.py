"""What each thread and rank is doing, whatever the evidence came from."""

from whyhang.analysis.event_log import ranks_of
from whyhang.analysis.live.states.frontier import ROOTED
from whyhang.analysis.live.states.job_view import JobView
from whyhang.analysis.live.states.pairing import signature

__all__ = ["ROOTED", "JobView", "ranks_of", "signature"]
