"""The errors in a log that are a rank's own, and no echo of a failure elsewhere."""

import signal
from collections.abc import Iterator

from msgspec.structs import replace

from whyhang.analysis.event_log import FailureSignal, Log, error_of, line_of, ranks_of
from whyhang.analysis.live.states.endings import advice, raised
from whyhang.knowledge import faults
from whyhang.knowledge.events.errors import (
    CAUGHT,
    CAUGHT_LAST,
    CUDA_ERROR,
    CUT_OFF,
    DIED_BESIDE,
    DIED_UNTOLD,
    ERROR,
    LAST_WORDS,
    LOADER_DIED,
    LOADER_TIMEOUT,
    OUT_OF_MEMORY,
)
from whyhang.knowledge.events.launchers import EXIT, SIGNALLED, STOPPED
from whyhang.knowledge.events.schedulers import CANCELLED, PREEMPTED
from whyhang.knowledge.events.torch import DUMP_SIGNAL, PEER_GONE
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.reasons import NO_KNOWN_REASON, reason_of
from whyhang.knowledge.stacks import is_launcher, operation_in, own_frame
from whyhang.model import Error, Event, Fact

_REASONS_IN_LAST_WORDS = ("bad_index", "loader_shm", "forked_cuda", "amd_bug")
"""The reasons that a kernel or a worker prints just before an error which only says that it failed."""
_MAX_LINES_SHOWN = 2


def own_failures(log: Log) -> Iterator[FailureSignal]:
    """Yield the errors that precede the first time-out and the launcher's clean-up. Later ones follow from those."""
    clean_up = [*log.time_outs, *log.of(STOPPED, SIGNALLED, CANCELLED, PREEMPTED), *log.interrupts]
    tracebacks = _own_tracebacks(log, clean_up)
    echoes = [*log.of(PEER_GONE), *log.errors("peer", "network", "nccl", "mismatch", "rendezvous")]
    last_words = log.not_after(log.of(LAST_WORDS), [*clean_up, *echoes])

    loader_lines = log.not_after(log.of(LOADER_DIED, LOADER_TIMEOUT), clean_up)
    if loader_lines:
        yield _loader_failure(loader_lines, last_words)

    gpu_lines = log.not_after(log.of(OUT_OF_MEMORY, CUDA_ERROR), clean_up)
    other_lines = tracebacks or last_words
    if gpu_lines:
        events = [event for event in gpu_lines if event.kind == gpu_lines[0].kind]
    elif other_lines and not loader_lines:
        error_type = other_lines[0].values.get("type")
        events = [event for event in other_lines if event.values.get("type") == error_type]
    else:
        yield from _cut_off_before_a_time_out(log, clean_up)
        return
    if _only_helpers_died(log, tracebacks):
        yield _died_beside(tracebacks)
    else:
        yield _LoggedError(log, events, tracebacks).as_signal(last_words)


def _cut_off_before_a_time_out(log: Log, clean_up: list[Event]) -> Iterator[FailureSignal]:
    """Yield the signal of a traceback without a last line, which begins at the top of a program that did not wait."""
    time_outs = log.time_outs
    events = log.not_after(log.of(CUT_OFF), clean_up)
    followed = set(map(id, events)) - set(map(id, log.not_before(events, time_outs)))
    for event in events:
        waited = event.rank in log.waiting or operation_in(event.stack)
        if id(event) not in followed or "uncaught" not in event.values or waited or is_launcher(event.stack):
            continue
        if event.rank is None and not log.silent(log.waiting) and log.size_is_stated:
            continue  # Every rank waited, so this is some other program's.
        ranks = ranks_of([event]) or log.lone_silent
        facts = [Fact(DIED_UNTOLD.name, ranks, sorted(log.waiting), stack=event.stack, events=[event, time_outs[0]])]
        yield FailureSignal(DIED_UNTOLD, facts, ranks, at=own_frame(event.stack))
        return


def _only_helpers_died(log: Log, tracebacks: list[Event]) -> bool:
    """Whether children, threads and tasks have all the log's errors, and no other line shows a wait or an end."""
    if not tracebacks or log.time_outs or log.of(STOPPED, PEER_GONE) or log.of_types_that(lambda row: row.fatal):
        return False
    return len(tracebacks) == len(log.of(ERROR)) and all(map(_is_a_helpers, tracebacks))


def _is_a_helpers(error: Event) -> bool:
    if "thread" in error.values or "asyncio" in error.values:
        return True
    # A child that has a rank, or that uses a GPU, is one of the job's workers.
    return "child" in error.values and error.rank is None and not _runs_torch(error)


def _runs_torch(error: Event) -> bool:
    return reason_of(error_of(error)) != NO_KNOWN_REASON or any(package_of(one.file) == "torch" for one in error.stack)


def _died_beside(tracebacks: list[Event]) -> FailureSignal:
    first = tracebacks[0]
    ranks = ranks_of([first])
    summary = Fact(DIED_BESIDE.name, ranks, error=error_of(first), stack=first.stack, events=[first])
    return FailureSignal(DIED_BESIDE, [summary], ranks, at=own_frame(first.stack))


def _own_tracebacks(log: Log, clean_up: list[Event]) -> list[Event]:
    own = log.errors("own")
    tracebacks = log.not_after(own, clean_up)
    if not tracebacks:
        # A launcher prints the traceback of the worker that failed after it has stopped the rest.
        relayed = [event for event in own if "index" in event.values or "rank" in event.values]
        tracebacks = log.not_after(relayed, log.time_outs)
    # A rank that goes on to wait like all the others got past its error, unless that was in the middle of a step.
    return [event for event in tracebacks if event.rank not in log.waiting]


def _loader_failure(events: list[Event], last_words: list[Event]) -> FailureSignal:
    ranks = ranks_of(events)
    why = _why(last_words, otherwise=advice(error_of(events[0])))
    if LOADER_DIED.matches(events[0]):
        return FailureSignal(LOADER_DIED, [Fact("worker_died", ranks, events=events), why], ranks)
    return FailureSignal(LOADER_TIMEOUT, [Fact("worker_timeout", ranks, events=events), why], ranks)


def _why(last_words: list[Event], otherwise: Fact) -> Fact:
    """Return the advice for what a kernel or a worker said just before the error, or else `otherwise`."""
    for event in last_words:
        if reason_of(error_of(event)) in _REASONS_IN_LAST_WORDS:
            return advice(error_of(event))._replace(events=[event])
    return otherwise._replace(events=last_words[:1])


class _LoggedError:
    """One kind of error, and what the log says of the ranks that had it."""

    def __init__(self, log: Log, events: list[Event], tracebacks: list[Event]) -> None:
        """Take the lines about the error, and the last lines of all the tracebacks, of which some may be its own."""
        self._log = log
        self._events = events
        lines = {line_of(event) for event in events}
        self._tracebacks = [event for event in tracebacks if event.quote and line_of(event) in lines]
        self._ranks = ranks_of([*events, *self._tracebacks]) or _ranks_that_the_launcher_saw_fail(log)
        self._error = self._read_error()
        sent_by_a_launcher = (-signal.SIGTERM, -signal.SIGKILL)
        exits = (event for event in log.of(EXIT) if event.rank in self._ranks)
        self._own_exits = [event for event in exits if event.number("status") not in sent_by_a_launcher]

    def _read_error(self) -> Error:
        first = self._events[0]
        error = error_of(self._tracebacks[0] if self._tracebacks else first, whole=True)
        if not ERROR.matches(first) and reason_of(error) == NO_KNOWN_REASON:
            # The line is no traceback's, or not a whole one.
            return replace(error_of(first), stack=error.stack)
        return error

    def as_signal(self, last_words: list[Event]) -> FailureSignal:
        """Return the signal of a death by this error, or of its having been caught."""
        log = self._log
        found = self._as_a_death(last_words)
        has_no_traceback_or_exit = not self._tracebacks and not log.of(EXIT)
        if self._seems_caught() and (log.time_outs or has_no_traceback_or_exit):
            found = self._as_caught(more_facts=list(found.facts[1:]))
        elif not self._ranks and log.time_outs and found.at and log.lone_silent:
            who = Fact("by_elimination", log.lone_silent, sorted(log.waiting))
            found = found._replace(facts=[*found.facts, who], points_at=log.lone_silent, rule=who.kind)

        facts = list(found.facts)
        if len(self._ranks) > 1 and len(self._ranks) >= (log.size or 0):
            found = found._replace(points_at=())
            facts.append(Fact("every_rank"))
        exits = self._own_exits or log.of(EXIT)
        facts.append(Fact("lines", events=[*exits[:1], *log.time_outs[:1]]))
        return found._replace(facts=facts)

    def _as_a_death(self, last_words: list[Event]) -> FailureSignal:
        death = raised(self._error, self._ranks, self._events[:_MAX_LINES_SHOWN])
        summary, what_to_do = death.facts
        facts = [summary._replace(error=self._error_to_show()), _why(last_words, otherwise=what_to_do)]
        if self._tracebacks and "because" in self._tracebacks[0].values:
            facts.append(Fact("because", events=self._tracebacks[:1]))
        return death._replace(facts=facts)

    def _error_to_show(self) -> Error:
        """Return the error with only the first line of its message."""
        if self._tracebacks and self._error.type:
            return replace(self._error, message=self._tracebacks[0].values.get("message", ""))
        return self._error

    def _seems_caught(self) -> bool:
        """Whether the ranks may have gone on after the error."""
        log = self._log
        first = self._events[0]
        is_fatal = CUDA_ERROR.matches(first) or LAST_WORDS.matches(first)
        if is_fatal or any("uncaught" in event.values for event in self._tracebacks):
            return False
        seen_alive_later = {*ranks_of(log.of(STOPPED, DUMP_SIGNAL)), *log.waiting}
        if not seen_alive_later.isdisjoint(self._ranks) or "thread" in first.values:
            return True
        if self._own_exits:
            return False
        return not self._tracebacks or bool(self._error.stack and log.time_outs)

    def _as_caught(self, more_facts: list[Fact]) -> FailureSignal:
        log = self._log
        signal_type = CAUGHT if log.time_outs else CAUGHT_LAST
        guessed_ranks = () if self._ranks else log.lone_silent
        only_others_waited = bool(log.waiting) and log.waiting.isdisjoint(self._ranks)
        facts = [
            Fact("had_error", self._ranks, error=self._error_to_show(), events=self._events[:_MAX_LINES_SHOWN]),
            Fact(signal_type.name, sorted(log.waiting - set(self._ranks)), guessed_ranks),
            *more_facts,
        ]
        return FailureSignal(
            signal_type,
            facts=facts,
            points_at=self._ranks or guessed_ranks,
            basis="reported" if only_others_waited and not guessed_ranks else "inferred",
            at=own_frame(self._error.stack),
        )


def _ranks_that_the_launcher_saw_fail(log: Log) -> tuple[int, ...]:
    """Return whose an unlabelled error is. Where some errors are echoes, the launcher's list cannot tell."""
    if log.time_outs or log.of(PEER_GONE) or log.errors("peer", "network", "nccl", "rendezvous"):
        return ()
    failed = []
    for event in log.of(EXIT):
        status = event.number("status") or 0
        if status > 0 or status == faults.ABORTED:
            failed.append(event)
    return ranks_of(failed)
