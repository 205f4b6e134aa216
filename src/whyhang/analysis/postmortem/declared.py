"""The events that are failure signals by their row alone. A new such row needs no code here."""

from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, signal_from
from whyhang.knowledge.events import catalog
from whyhang.knowledge.events.nccl import LINK, VERSION
from whyhang.knowledge.events.torch import TIMEOUT
from whyhang.model import Event


def declared_signals(log: Log) -> Iterator[FailureSignal]:
    """Yield a signal for each type of event that declares when it counts, and that the log has at such a place."""
    watchdog_time_outs = watchdog_time_outs_in_order(log)
    for row in catalog.FAILURE_EVENT_TYPES:
        if row.counts == "if_derived":
            continue
        events = log.of(row)
        if events and row.counts == "before_time_outs":
            # Ranks that go on after a time-out of any kind are out of step, so a mismatch can follow from any.
            time_outs = log.time_outs if row.cause == "collective_mismatch" else watchdog_time_outs
            events = log.not_after(events, time_outs)
        if events:
            yield signal_from(row, events)


def watchdog_time_outs_in_order(log: Log) -> list[Event]:
    """Return the watchdog's time-outs whose place among NCCL's own lines can be trusted.

    Where even NCCL's start-up lines follow the time-outs, its output was buffered and the order says nothing.
    """
    return log.not_before(log.of(TIMEOUT), log.of(LINK, VERSION))
