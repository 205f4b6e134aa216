"""The lines of a log which show that something failed, and not what: time-outs, lost peers and exit statuses.

The launcher's "Root Cause" is only the first process that it saw end, so it is named and not blamed.
"""

from collections.abc import Iterator, Sequence

from whyhang.analysis.event_log import FailureSignal, Log, error_of, ranks_of, signal_from
from whyhang.analysis.live.states.endings import advice
from whyhang.analysis.postmortem.last_lines import after_a_failed_task
from whyhang.knowledge import faults
from whyhang.knowledge.events.engines import WORKER_LOST
from whyhang.knowledge.events.errors import CUT_OFF
from whyhang.knowledge.events.launchers import EXIT, EXIT_SIGNAL, EXIT_STATUS, RELAYED, SIGNALLED
from whyhang.knowledge.events.nccl import NCCL_ERROR, NCCL_LAST, NCCL_MISUSED, NCCL_WARNING
from whyhang.knowledge.events.rendezvous import KEY_TIMEOUT
from whyhang.knowledge.events.schedulers import CANCELLED, PREEMPTED
from whyhang.knowledge.events.torch import DUMP_SIGNAL, LOST_PEER, PEER_GONE, REMOTE_ERROR, TIMED_OUT
from whyhang.knowledge.reasons import NO_KNOWN_REASON, reason_in_nccl, reason_of
from whyhang.knowledge.stacks import is_launcher
from whyhang.model import Error, Event, Fact
from whyhang.model.history import DEFAULT_GROUP

_MAX_LINES_SHOWN = 2


def echoes(log: Log) -> Iterator[FailureSignal]:
    """Yield a signal for each kind of echo that the log has."""
    if lines_of_ranks_that_timed_out(log) or log.of(DUMP_SIGNAL) or log.errors("wait"):
        yield FailureSignal(TIMED_OUT)
    if events := log.of(REMOTE_ERROR):
        yield _remote_error(events)
    yield from _lost_peers(log)
    if events := log.errors("nccl"):
        yield nccl_failed(
            error_of(events[0], whole=True),
            ranks_of(events),
            events=events[:_MAX_LINES_SHOWN],
            warnings=log.of(NCCL_LAST, NCCL_WARNING),
        )
    if events := [event for event in log.errors("launcher") if not is_launcher(event.stack)]:
        yield _relayed(events[0])
    if events := [event for event in log.of(CUT_OFF) if "last" in event.values]:
        yield signal_from(CUT_OFF, events)
    if events := [event for event in log.of(EXIT) if event.number("status")]:
        yield _bad_exit(events)


def lines_of_ranks_that_timed_out(log: Log) -> list[Event]:
    """Return the lines, other than tracebacks, in which a rank says that its own wait timed out."""
    return log.of_types_that(lambda row: row.shows_time_out and row.shows_rank_waiting)


def _remote_error(events: list[Event]) -> FailureSignal:
    group = events[0].values.get("guid", "?")
    names = [] if group == DEFAULT_GROUP else [group]
    summary = Fact(REMOTE_ERROR.name, names=names, events=events)
    return FailureSignal(REMOTE_ERROR, [summary], waiting=ranks_of(events))


def _lost_peers(log: Log) -> Iterator[FailureSignal]:
    """Yield the losses of a worker or a peer that came before the job was ended from outside."""
    from_within = after_a_failed_task(log)
    cancellations = [event for event in log.of(CANCELLED) if "why" in event.values and event not in from_within]
    from_outside = [*log.of(PREEMPTED, SIGNALLED), *cancellations]
    lost = [*log.of(PEER_GONE, KEY_TIMEOUT), *log.errors("peer", "network")]
    if events := log.not_after(log.of(WORKER_LOST), [*from_outside, *lost]):
        yield signal_from(WORKER_LOST, events[:1], ranks_of(events[:1]))
    if log.not_after(lost, from_outside):
        yield FailureSignal(LOST_PEER)


def nccl_failed(
    error: Error, ranks: Sequence[int], *, events: Sequence[Event] = (), warnings: Sequence[Event] = ()
) -> FailureSignal:
    """Return the signal of an error that torch raised for NCCL. `warnings` are NCCL's own lines about it."""
    reason = reason_in_nccl(error)
    signal_type = NCCL_MISUSED if reason == NCCL_MISUSED.name else NCCL_ERROR
    facts = [
        Fact(signal_type.name, ranks, error=error, events=events),
        Fact("lines", events=warnings[-_MAX_LINES_SHOWN:]),
    ]
    if last_errors := [event for event in warnings if NCCL_LAST.matches(event)]:
        facts.append(Fact("last_error", events=last_errors[:1]))
    if reason == "cuda_in_nccl":
        facts.append(Fact("cuda_in_nccl"))
    return FailureSignal(signal_type, facts)


def _relayed(event: Event) -> FailureSignal:
    """Return the signal of an error by which a parent process says that one of its workers has failed."""
    error = error_of(event)
    why = Fact("no_reason") if reason_of(error) == NO_KNOWN_REASON else advice(error)
    return FailureSignal(RELAYED, [Fact(RELAYED.name, error=error, events=[event]), why])


def _bad_exit(exits: list[Event]) -> FailureSignal:
    status = exits[0].number("status") or 0
    facts = [Fact("ended", ranks_of(exits[:1]), number=status, events=exits), Fact("no_reason")]
    if status == faults.ABORTED:
        facts.append(Fact("watchdog_abort"))
    return FailureSignal(EXIT_STATUS if status > 0 else EXIT_SIGNAL, facts)
