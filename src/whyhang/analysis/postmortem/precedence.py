"""Step 2 of the post-mortem: rank the failure signals, and keep those that can have come first.

Each type of signal has a fixed precedence: it can follow from any type that precedes it. An explanation may have been
the first thing to go wrong. A symptom is reported only where nothing explains it, unless it is of the machine.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.analysis.event_log import FailureSignal
from whyhang.analysis.live.graph import Graph, RootCause
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import is_victim
from whyhang.analysis.postmortem.counters import counters_that_clash, counters_that_lag
from whyhang.analysis.postmortem.gathering import signals_in_events, signals_of_the_end
from whyhang.analysis.postmortem.pasted_stacks import read_pasted_stacks
from whyhang.knowledge.events.comparisons import BLOCKED, COUNTERS_CLASH, COUNTERS_LAG
from whyhang.knowledge.faults import ABORTED
from whyhang.model import Kind, State

logger = logging.getLogger(__name__)


class RankedSignal(NamedTuple):
    """A failure signal that is worth a finding."""

    signal: FailureSignal
    waiters: Sequence[State] = ()
    """The ranks that waited, or lost a peer, because of it."""
    root_causes: Sequence[RootCause] = ()
    """The waits that it consists of, where counters or pasted stacks show real ones. The live causes explain those."""


class PostMortem:
    """The failure signals of a job that is over. They are ranked on first use, and only once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property
    def best(self) -> RankedSignal:
        return self.ranked[0]

    @functools.cached_property
    def ranked(self) -> list[RankedSignal]:
        """The signals that are worth a finding, in order of precedence. There is always at least one."""
        job = self._graph.job
        stacks = read_pasted_stacks(job)
        waiters = [*_ranks_that_waited(job), *stacks.waiters]

        signals = [*signals_of_the_end(job), *signals_in_events(job.log), *stacks.signals]
        found = [RankedSignal(signal, waiters) for signal in signals]
        if stacks.blocked:
            found.append(RankedSignal(FailureSignal(BLOCKED), waiters, stacks.blocked))
        if job.evidence_source.reported:
            found += _signals_in_counters(self._graph)
        return _rank(found, needs_an_answer=True)


def rank_signals_of_a_running_job(job: JobView) -> list[RankedSignal]:
    """Return the signals that may lie behind a wait that is going on, such as a GPU fault in the kernel's log.

    How some of the job's processes have ended is not among them: that is part of the wait graph.
    """
    found = [RankedSignal(signal) for signal in signals_in_events(job.log)]
    return _rank(found, needs_an_answer=False)


def _rank(found: list[RankedSignal], needs_an_answer: bool) -> list[RankedSignal]:
    """Keep the explanations, or else the first symptom if an answer is needed, and all that is of the machine."""
    found = sorted(found, key=lambda one: one.signal.type.precedence)
    kept = []
    for one in found:
        is_the_best_there_is = needs_an_answer and one is found[0]
        if not one.signal.type.is_symptom or is_the_best_there_is:
            kept.append(one)
        elif one.signal.type.of_the_machine:
            # It holds beside any other finding, but nobody is known to have waited for it.
            kept.append(one._replace(waiters=()))

    if kept and logger.isEnabledFor(logging.DEBUG):
        others = [one.signal.type.name for one in found if one.signal is not kept[0].signal]
        logger.debug(
            "failure signal %s takes precedence over: %s", kept[0].signal.type.name, ", ".join(others) or "none"
        )
    return kept


def _ranks_that_waited(job: JobView) -> list[State]:
    """Return the ranks that say they waited or lost a peer, and those that ended as such ranks do."""
    ranks = set(job.log.waiting)
    for rank, process in job.ranks.items():
        if is_victim(process) or process.status == ABORTED:
            ranks.add(rank)
    return [State(Kind.VICTIM, rank=rank) for rank in sorted(ranks)]


def _signals_in_counters(graph: Graph) -> list[RankedSignal]:
    found = []
    if clashing := counters_that_clash(graph):
        found.append(RankedSignal(FailureSignal(COUNTERS_CLASH), root_causes=clashing))
    if lagging := counters_that_lag(graph):
        found.append(RankedSignal(FailureSignal(COUNTERS_LAG), root_causes=lagging))
    return found
