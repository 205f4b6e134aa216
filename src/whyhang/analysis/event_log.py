"""The events of the evidence, indexed: what came before what, and which ranks say that they waited."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from whyhang.knowledge.errors import Role, role_in_a_log
from whyhang.knowledge.stacks import operation_in
from whyhang.model import Basis, Error, Event, Evidence, Fact, Frame, State
from whyhang.model.history import DEFAULT_GROUP
from whyhang.model.ranks import MAX_RANKS

_MAX_SILENT = 1 << 16
_TIME_OUTS = ("timeout", "gloo_timeout", "watchdog_stuck", "barrier_late", "barrier_reached", "counters", "dump_signal",
              "desync_late", "desync_joined", "horovod_missing", "horovod_ready", "engine_stuck")  # fmt: skip


class FailureSignal(NamedTuple):
    """A row of `knowledge/signs.py` that the evidence bears out."""

    kind: str
    facts: Sequence[Fact] = ()
    points_at: Sequence[int] = ()
    basis: Basis = "reported"
    waiting: Sequence[int] = ()
    at: Frame | None = None
    states: Sequence[State] = ()


def said(kind: str, events: Sequence[Event], points_at: Sequence[int] = (), *more: Fact) -> FailureSignal:
    """A sign whose first fact, of the same kind, is that these events were reported by their ranks."""
    return FailureSignal(kind, (Fact(kind, ranks_of(events), points_at, events=events), *more), points_at)


def ranks_of(things: Iterable[Event | State]) -> tuple[int, ...]:
    return tuple(sorted({thing.rank for thing in things if thing.rank is not None}))


def error_of(event: Event, whole: bool = False) -> Error:
    """`whole`: with the lines of its message after the first."""
    message = (whole and event.values.get("whole")) or event.values.get("message", "")
    return Error(event.values.get("type", ""), message, "fatal", event.stack, quote=event.quote)


class Log:
    def __init__(self, evidence: Evidence, victims: Iterable[int] = ()) -> None:
        """`victims` were seen to fail while they waited."""
        self.evidence, self._victims = evidence, victims
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, event in enumerate(evidence.events):
            self._places[event.kind].append(place)
        self._order = {id(event): place for place, event in enumerate(evidence.events)}
        self._roles = [(event, role_in_a_log(error_of(event, whole=True))) for event in self.of("error")]

    def errors(self, *roles: Role) -> list[Event]:
        return [event for event, role in self._roles if role in roles]

    def of(self, *kinds: str) -> list[Event]:
        """In the order of the log."""
        return [self.evidence.events[p] for p in sorted(p for kind in kinds for p in self._places.get(kind, ()))]

    def not_after(self, events: list[Event], others: list[Event], failure_signal: int = 1) -> list[Event]:
        """Those of `events` that none of `others` precedes in their own file. Across files, order means nothing."""
        first: dict[str | None, float] = defaultdict(lambda: math.inf)
        for other in others:
            file = _file(other)
            first[file] = min(first[file], failure_signal * self._order[id(other)])
        return [e for e in events if failure_signal * self._order[id(e)] <= first[_file(e)]]

    def not_before(self, events: list[Event], others: list[Event]) -> list[Event]:
        return self.not_after(events, others, -1)

    def last(self, kind: str, lines: int = 0) -> list[Event]:
        """Those that at most so many lines of their file follow."""
        ends = {event.quote.file: event.quote.line for event in self.of("end") if event.quote}
        return [e for e in self.of(kind) if e.quote and e.quote.line + lines >= ends.get(e.quote.file, 0)]

    @cached_property
    def time_outs(self) -> list[Event]:
        """Signs that the job waited for long."""
        return [*self.of(*_TIME_OUTS), *self.errors("wait")]

    @cached_property
    def interrupts(self) -> list[Event]:
        """Ctrl-C, in a rank or in its launcher."""
        return [event for event in self.of("error") if event.values.get("type") == "KeyboardInterrupt"]

    @cached_property
    def waiting(self) -> set[int]:
        """Ranks that say they waited, or that they lost a peer."""
        lines = self.of("timeout", "gloo_timeout", "barrier_reached", "counters", "peer_gone")
        lines += [event for event in self.of("dump_signal") if "own" in event.values or self._has_arrived(event)]
        return {*ranks_of([*lines, *self.errors("wait", "peer", "network")]), *self._victims}

    @cached_property
    def also_waiting(self) -> list[Event]:
        """Lines that show a wait for peers, and that may be those of a rank which reports no time-out."""
        stacks = (event for event in self.of("error", "thread", "cut_off") if operation_in(event.stack))
        lines = [*self.errors("mismatch", "rendezvous", "nccl"), *stacks, *self.of("store_wait", "store_timeout")]
        reporting = set(map(id, self.errors("wait", "peer", "network")))
        return [event for event in lines if event.rank not in self.waiting and id(event) not in reporting]

    def may_wait_too(self, rank: int) -> list[Event]:
        return sorted((e for e in self.also_waiting if e.rank in (None, rank)), key=lambda event: event.rank is None)

    @cached_property
    def blocked_at(self) -> int | None:
        """The first collective of the default group that a rank timed out in."""
        pending = (p for process in self.evidence.processes for p in process.pending)
        seqs = [p.seq for p in pending if p.group == DEFAULT_GROUP and p.seq]
        for event in self.of("dump_signal") if not seqs else ():
            done = max(event.number("completed") or 0, 0)
            seqs += [done + 1] if "own" in event.values and (event.number("enqueued") or 0) > done else []
        return min(seqs, default=None)

    def _has_arrived(self, dump_signal: Event) -> bool:
        """The first time-out signals every rank, including those whose own is a moment away."""
        return self.blocked_at is not None and (dump_signal.number("enqueued") or 0) >= self.blocked_at

    @cached_property
    def size(self) -> int | None:
        """The world size, or else the number of ranks that the log shows there to be at least."""
        stated = (p.world_size for p in self.evidence.processes)
        lines = [event.number("world") for event in self.of("world", "member_started", "store_passed")]
        ended = {(e.host, e.values.get("pid") or e.rank) for e in self.of("exit", "stopped") if _is_worker(e)}
        highest = max((event.rank for event in self.evidence.events if event.rank is not None), default=-1)
        size = max(highest + 1, len({key for _, key in ended}), *filter(None, [*stated, *lines]))
        return size if 0 < size <= MAX_RANKS else None

    @cached_property
    def size_is_stated(self) -> bool:
        return any(p.world_size for p in self.evidence.processes) or bool(self.of("stopped"))

    def silent(self, waiting: set[int]) -> set[int]:
        return set(range(min(self.size or 0, len(waiting) + _MAX_SILENT))) - waiting

    @cached_property
    def lone_silent(self) -> tuple[int, ...]:
        """The one rank that does not say it waited, where all the others, and at least two, do."""
        silent = self.silent(self.waiting)
        is_lone = len(silent) == 1 < len(self.waiting) and not self.may_wait_too(*silent)
        return tuple(silent) if is_lone and not self.of("folded") else ()


def _file(event: Event) -> str | None:
    return event.quote.file if event.quote else None


def _is_worker(event: Event) -> bool:
    return "pid" in event.values or "index" in event.values
