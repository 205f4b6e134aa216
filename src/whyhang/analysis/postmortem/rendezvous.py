"""Ranks that a log says could not find each other at start-up."""

import re
from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, error_of, ranks_of, signal_from
from whyhang.analysis.postmortem.progress_bars import fact_of, long_work_beside
from whyhang.knowledge.events import FailureEventType
from whyhang.knowledge.events.engines import FOLDED
from whyhang.knowledge.events.rendezvous import (
    AGENT_RENDEZVOUS,
    AGENTS_LOST,
    AGENTS_TIMEOUT,
    CONNECT_FAILED,
    CONNECT_RETRY,
    CONNECT_TIMEOUT,
    JOIN_FAILED,
    KEY_TIMEOUT,
    MEMBER_STARTED,
    NAME_UNKNOWN,
    STORE_TIMEOUT,
    STORE_WAIT,
)
from whyhang.model import Fact

_STORE_IS_GONE = re.compile("reset|closed|Broken|recv")
"""Matches how a wait for a key ended, where it lost its connection and did not time out."""


def failed_rendezvous(log: Log) -> Iterator[FailureSignal]:
    """Yield a signal for each way in which the ranks failed to meet. The ranks that report one are those that wait."""
    signals = (
        _too_few_joined(log, STORE_TIMEOUT),
        _too_few_joined(log, STORE_WAIT),
        _store_unreachable(log),
        _key_never_set(log),
        _agents_did_not_meet(log),
        _error_in_joining(log),
        _too_few_started(log),
    )
    for signal in signals:
        if signal:
            yield signal._replace(waiting=signal.facts[0].ranks)


def _too_few_joined(log: Log, event_type: FailureEventType) -> FailureSignal | None:
    """Return what the store's count of ranks shows, and accuse the one that is absent if all the others report."""
    events = log.of(event_type)
    if not events:
        return None
    joined = events[-1].number("joined") or 0
    world_size = events[-1].number("world") or 0
    if joined > world_size:
        return FailureSignal(event_type, [Fact("stale_store", number=joined, total=world_size, events=events[-2:])])

    present = ranks_of([*events, *log.of(STORE_WAIT)])
    absent: tuple[int, ...] = ()
    if len(present) == joined == world_size - 1 and not log.of(FOLDED):
        absent = tuple(set(range(world_size)) - set(present))[:1]
    summary = Fact("head_count", present, absent, number=joined, total=world_size, events=events)
    return FailureSignal(event_type, [summary], absent)


def _store_unreachable(log: Log) -> FailureSignal | None:
    retries = log.of(CONNECT_RETRY, NAME_UNKNOWN)
    if failures := log.of(CONNECT_TIMEOUT, CONNECT_FAILED):
        signal_type = CONNECT_TIMEOUT if log.of(CONNECT_TIMEOUT) else CONNECT_FAILED
        return signal_from(signal_type, [failures[0], *retries[:1], *failures[1:]], worded_as="unreachable")
    if retries:
        return signal_from(CONNECT_RETRY, retries, worded_as="unreachable")
    return None


def _key_never_set(log: Log) -> FailureSignal | None:
    events = [event for event in log.of(KEY_TIMEOUT) if not _STORE_IS_GONE.search(event.values.get("how", ""))]
    if not events or log.time_outs:
        return None
    facts = []
    if for_nccls_id := [event for event in events if "root" in event.values]:
        facts.append(Fact("unique_id", events=for_nccls_id[:1]))
    if work := long_work_beside(log, events):
        facts.append(fact_of(work, events[0]))
    return signal_from(KEY_TIMEOUT, events, more_facts=facts)


def _agents_did_not_meet(log: Log) -> FailureSignal | None:
    """Return the signal of torchrun's own rendezvous, unless it failed only after workers had."""
    events = log.not_after(log.of(AGENT_RENDEZVOUS), log.of_types_that(lambda row: row.shows_worker_ended))
    if not events or log.time_outs:
        return None
    signal_type = AGENTS_TIMEOUT if events[0].values.get("how") == "Timeout" else AGENTS_LOST
    return signal_from(signal_type, events, worded_as="agents")


def _error_in_joining(log: Log) -> FailureSignal | None:
    """Return the signal of a traceback from the rendezvous, unless a more specific line is there."""
    events = log.errors("rendezvous")
    if not events or log.of(KEY_TIMEOUT, STORE_WAIT, CONNECT_RETRY):
        return None
    summary = Fact(JOIN_FAILED.name, ranks_of(events), error=error_of(events[0]), events=events)
    return FailureSignal(JOIN_FAILED, [summary])


def _too_few_started(log: Log) -> FailureSignal | None:
    events = log.of(MEMBER_STARTED)
    if not events or len(ranks_of(events)) >= (events[-1].number("world") or 0):
        return None
    return signal_from(MEMBER_STARTED, events)
