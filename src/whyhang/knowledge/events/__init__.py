"""Every kind of event and of failure signal, each declared once, as a constant in the module of its subject.

An event is something that a log, the kernel or a driver said. A failure signal is something that went wrong, as an
analysis of a job that is over can see it. `rows.py` says what a row holds, `tiers.py` which signal explains which,
and `catalog.py` finds all the rows.
"""

from whyhang.knowledge.events.rows import EventType, FailureEventType, LinePattern, SignalType, Source
from whyhang.knowledge.events.tiers import Tier

__all__ = ["EventType", "FailureEventType", "LinePattern", "SignalType", "Source", "Tier"]
