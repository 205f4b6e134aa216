"""The events of the evidence, indexed: what came before what, and which ranks say that they waited."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from whyhang.knowledge.errors import Role, role_in_a_log
from whyhang.knowledge.events import EventType, SignalType
from whyhang.knowledge.events.catalog import EVENT_TYPES
from whyhang.knowledge.events.engines import FOLDED
from whyhang.knowledge.events.errors import CUT_OFF, ERROR
from whyhang.knowledge.events.job import END, THREAD
from whyhang.knowledge.events.launchers import STOPPED, WORLD
from whyhang.knowledge.events.rendezvous import MEMBER_STARTED, STORE_PASSED, STORE_TIMEOUT, STORE_WAIT
from whyhang.knowledge.events.torch import DUMP_SIGNAL
from whyhang.knowledge.stacks import operation_in
from whyhang.model import Basis, Error, Event, Evidence, Fact, Frame, State
from whyhang.model.history import DEFAULT_GROUP
from whyhang.model.ranks import MAX_RANKS

_MAX_SILENT_RANKS = 1 << 16
"""The most ranks that are listed as silent. A garbled number can make the world seem very large."""
_ROLES_OF_A_VICTIM: tuple[Role, ...] = ("wait", "peer", "network")
"""The roles of the errors by which a rank says that it waited in vain, or lost a peer."""


class FailureSignal(NamedTuple):
    """Something that went wrong, as the evidence shows it. Its type is a row in `knowledge/events/`."""

    type: SignalType
    facts: Sequence[Fact] = ()
    """What a finding says of it. The first is the summary."""
    points_at: Sequence[int] = ()
    """The ranks that it accuses."""
    basis: Basis = "reported"
    waiting: Sequence[int] = ()
    """The ranks that it shows to have been held up."""
    at: Frame | None = None
    """The line of the job's code at which it went wrong."""
    states: Sequence[State] = ()
    """The threads or processes that it is about, where they need to be compared with others."""
    rule: str = "named_by_the_signal"
    """The name of the rule that chose `points_at`."""


def signal_from(
    signal_type: SignalType,
    events: Sequence[Event],
    points_at: Sequence[int] = (),
    *,
    worded_as: str | None = None,
    more_facts: Sequence[Fact] = (),
) -> FailureSignal:
    """Return a signal whose summary is that these events were reported by their ranks.

    The summary has the words of the signal's type, unless `worded_as` names another kind of fact.
    """
    summary = Fact(worded_as or signal_type.name, ranks_of(events), points_at, events=events)
    return FailureSignal(signal_type, (summary, *more_facts), points_at)


def ranks_of(things: Iterable[Event | State]) -> tuple[int, ...]:
    """Return the ranks that are known among these, each once and in order."""
    return tuple(sorted({thing.rank for thing in things if thing.rank is not None}))


def error_of(event: Event, whole: bool = False) -> Error:
    """Return the error that an event reports. With `whole`, its message has the lines after the first too."""
    message = event.values.get("message", "")
    if whole:
        message = event.values.get("whole") or message
    return Error(event.values.get("type", ""), message, "fatal", stack=event.stack, quote=event.quote)


def line_of(event: Event) -> tuple[str, int] | None:
    """Return the file and the number of the line that an event was read from."""
    return (event.quote.file, event.quote.line) if event.quote else None


class Log:
    """The events of the evidence, whether they come from log files or from the kernel and drivers of a live job."""

    def __init__(self, evidence: Evidence, victims: Iterable[int] = ()) -> None:
        """Index the events. `victims` are the ranks that were seen to fail while they waited."""
        self.evidence = evidence
        self.victims = frozenset(victims)
        self._indices_by_kind: dict[str, list[int]] = defaultdict(list)
        self._index_by_id: dict[int, int] = {}
        for index, event in enumerate(evidence.events):
            self._indices_by_kind[event.kind].append(index)
            self._index_by_id[id(event)] = index
        self._roles = [(event, role_in_a_log(error_of(event, whole=True))) for event in self.of(ERROR)]

    def of(self, *types: EventType) -> list[Event]:
        """Return the events of these types, in the order of the log."""
        indices: list[int] = []
        for event_type in types:
            indices += self._indices_by_kind.get(event_type.name, ())
        return [self.evidence.events[index] for index in sorted(indices)]

    def of_types_that(self, has_flag: Callable[[EventType], bool]) -> list[Event]:
        """Return the events whose type has some property, in the order of the log."""
        types = (EVENT_TYPES[kind] for kind in self._indices_by_kind if kind in EVENT_TYPES)
        return self.of(*filter(has_flag, types))

    def errors(self, *roles: Role) -> list[Event]:
        """Return the tracebacks whose errors have one of these roles."""
        return [event for event, role in self._roles if role in roles]

    def not_after(self, events: list[Event], others: list[Event]) -> list[Event]:
        """Return the `events` that none of `others` precedes in their own file. Across files, order means nothing."""
        first = self._index_in_each_file(others, min)
        return [event for event in events if self._index(event) <= first.get(_file_of(event), self._index(event))]

    def not_before(self, events: list[Event], others: list[Event]) -> list[Event]:
        """Return the `events` that none of `others` follows in their own file."""
        last = self._index_in_each_file(others, max)
        return [event for event in events if self._index(event) >= last.get(_file_of(event), self._index(event))]

    def _index_in_each_file(self, events: list[Event], choose: Callable[[int, int], int]) -> dict[str | None, int]:
        chosen: dict[str | None, int] = {}
        for event in events:
            file = _file_of(event)
            index = self._index(event)
            chosen[file] = choose(index, chosen.get(file, index))
        return chosen

    def _index(self, event: Event) -> int:
        return self._index_by_id[id(event)]

    def near_the_end(self, event_type: EventType, within_lines: int = 0) -> list[Event]:
        """Return the events of a type that at most so many lines of their file follow."""
        last_lines = {event.quote.file: event.quote.line for event in self.of(END) if event.quote}
        found = []
        for event in self.of(event_type):
            if event.quote and event.quote.line + within_lines >= last_lines.get(event.quote.file, 0):
                found.append(event)
        return found

    @cached_property
    def time_outs(self) -> list[Event]:
        """The events which show that the job waited for long."""
        return [*self.of_types_that(lambda row: row.shows_time_out), *self.errors("wait")]

    @cached_property
    def interrupts(self) -> list[Event]:
        """The tracebacks of Ctrl-C, in a rank or in its launcher."""
        return [event for event in self.of(ERROR) if event.values.get("type") == "KeyboardInterrupt"]

    @cached_property
    def waiting(self) -> set[int]:
        """The ranks that say they waited, or that they lost a peer."""
        events = self.of_types_that(lambda row: row.shows_rank_waiting)
        events += [event for event in self.of(DUMP_SIGNAL) if "own" in event.values or self._has_arrived(event)]
        events += self.errors(*_ROLES_OF_A_VICTIM)
        return {*ranks_of(events), *self.victims}

    @cached_property
    def _other_waits(self) -> list[Event]:
        """The lines that show a wait for peers, and that may be those of a rank which reports no time-out."""
        events = self.errors("mismatch", "rendezvous", "nccl")
        events += [event for event in self.of(ERROR, THREAD, CUT_OFF) if operation_in(event.stack)]
        events += self.of(STORE_WAIT, STORE_TIMEOUT)
        of_victims = {id(event) for event in self.errors(*_ROLES_OF_A_VICTIM)}
        return [event for event in events if event.rank not in self.waiting and id(event) not in of_victims]

    def may_wait_too(self, rank: int) -> list[Event]:
        """Return the lines which suggest that a silent rank waited too: its own, and then those with no rank."""
        own = [event for event in self._other_waits if event.rank == rank]
        unlabelled = [event for event in self._other_waits if event.rank is None]
        return own + unlabelled

    @cached_property
    def blocked_at(self) -> int | None:
        """The number of the first collective of the default group that a rank timed out in."""
        numbers = []
        for process in self.evidence.processes:
            numbers += [pending.seq for pending in process.pending if pending.group == DEFAULT_GROUP and pending.seq]
        if numbers:
            return min(numbers)
        for event in self.of(DUMP_SIGNAL):
            completed = max(event.number("completed") or 0, 0)
            if "own" in event.values and (event.number("enqueued") or 0) > completed:
                numbers.append(completed + 1)
        return min(numbers, default=None)

    def _has_arrived(self, dump_signal: Event) -> bool:
        """Whether a rank that was told to dump had issued the collective that timed out.

        The first time-out signals every rank, including those whose own is a moment away.
        """
        return self.blocked_at is not None and (dump_signal.number("enqueued") or 0) >= self.blocked_at

    @cached_property
    def size(self) -> int | None:
        """The world size, or else the number of ranks that the log shows there to be at least."""
        sizes = [process.world_size or 0 for process in self.evidence.processes]
        sizes += [event.number("world") or 0 for event in self.of(WORLD, MEMBER_STARTED, STORE_PASSED)]
        sizes += [event.rank + 1 for event in self.evidence.events if event.rank is not None]
        size = max([self._count_ended_workers(), *sizes])
        return size if 0 < size <= MAX_RANKS else None

    def _count_ended_workers(self) -> int:
        """Count the workers that launchers report. Not by host, since only some of the lines about one name it."""
        workers = set()
        for event in self.of_types_that(lambda row: row.shows_worker_ended):
            if "pid" in event.values or "index" in event.values:
                workers.add(event.values.get("pid") or event.rank)
        return len(workers)

    @cached_property
    def size_is_stated(self) -> bool:
        """Whether `size` is the whole job's: a rank states it, or the launcher lists the workers that it stops."""
        stated = max((process.world_size or 0 for process in self.evidence.processes), default=0)
        # A size below a rank that speaks is that of some part of the job.
        return stated >= (self.size or 1) or bool(self.of(STOPPED))

    def silent(self, waiting: set[int]) -> set[int]:
        """Return the job's ranks that are not among `waiting`."""
        size = min(self.size or 0, len(waiting) + _MAX_SILENT_RANKS)
        return set(range(size)) - waiting

    @cached_property
    def lone_silent(self) -> tuple[int, ...]:
        """The one rank that does not say it waited, where all the others do: at least two, or a stated world's."""
        silent = self.silent(self.waiting)
        enough_speak = len(self.waiting) > 1 or (self.size_is_stated and bool(self.waiting))
        if len(silent) != 1 or not enough_speak or self.of(FOLDED):
            return ()
        rank = silent.pop()
        return () if self.may_wait_too(rank) else (rank,)


def _file_of(event: Event) -> str | None:
    return event.quote.file if event.quote else None
