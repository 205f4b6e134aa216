"""Step 1 of the post-mortem: collect the failure signals that events and processes show."""

from collections.abc import Callable, Iterable

from whyhang.analysis.event_log import FailureSignal, Log
from whyhang.analysis.live.states import JobView
from whyhang.analysis.postmortem.comparisons import fingerprints, late_ranks, unranked_calls
from whyhang.analysis.postmortem.declared import declared_signals
from whyhang.analysis.postmortem.echoes import echoes
from whyhang.analysis.postmortem.gpu_faults import gpu_faults
from whyhang.analysis.postmortem.kills import kills
from whyhang.analysis.postmortem.last_lines import ended_from_outside, how_far
from whyhang.analysis.postmortem.machine import host_tables, ras_reports
from whyhang.analysis.postmortem.network import nccl_warnings
from whyhang.analysis.postmortem.own_errors import own_failures
from whyhang.analysis.postmortem.process_endings import signals_of_processes
from whyhang.analysis.postmortem.rendezvous import failed_rendezvous

_FINDERS: tuple[Callable[[Log], Iterable[FailureSignal]], ...] = (
    gpu_faults,
    ras_reports,
    host_tables,
    declared_signals,
    nccl_warnings,
    failed_rendezvous,
    fingerprints,
    late_ranks,
    unranked_calls,
    own_failures,
    kills,
    echoes,
    ended_from_outside,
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
        return list(how_far(job.log))
    return list(signals_of_processes(job))
