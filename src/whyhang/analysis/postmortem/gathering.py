"""Step 1 of the post-mortem: collect the failure signals that events and processes show."""

from collections.abc import Callable, Iterable

from whyhang.analysis.event_log import FailureSignal, Log
from whyhang.analysis.live.states import JobView, endings
from whyhang.analysis.postmortem import comparisons, last_lines, machine, network, reported_endings

_FINDERS: tuple[Callable[[Log], Iterable[FailureSignal]], ...] = (
    machine.gpu_faults,
    machine.ras,
    machine.host_tables,
    network.warnings,
    network.rendezvous,
    comparisons.fingerprints,
    comparisons.late_ranks,
    comparisons.unranked_calls,
    reported_endings.own_failures,
    reported_endings.kills,
    reported_endings.echoes,
    last_lines.ended_from_outside,
)
"""The functions that find failure signals in events. Their order matters only between two signals of one type."""


def signals_in_events(log: Log) -> list[FailureSignal]:
    """Return what logs, the kernel and the drivers report. A job that still runs can have these too."""
    if not log.evidence.events:
        return []
    return [signal for find in _FINDERS for signal in find(log)]


def signals_of_the_end(job: JobView) -> list[FailureSignal]:
    """Return how a job that is over has ended. There is always at least one signal."""
    if job.evidence_source.reported:
        return list(last_lines.how_far(job.log))
    return list(endings.of_processes(job))
