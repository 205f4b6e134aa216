"""What the rules for logs ask of the evidence, and how they answer."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from whyhang.model.diagnosis import Finding, Verdict
from whyhang.model.evidence import Event, Evidence
from whyhang.model.history import DEFAULT_GROUP, Quote
from whyhang.model.ranks import MAX_RANKS, name_ranks

TAKE_STACKS = (
    "While it hangs, take every rank's stack: `whyhang attach` on each node, or `py-spy dump --pid PID` for each rank."
)
RERUN = "Rerun as `whyhang run -- COMMAND`: it keeps each rank's collectives and caught errors, and names the line."
ALL_LOGS = "Pass the whole log of every node to `whyhang explain`."
_MAX_SILENT = 1 << 16
_TIME_OUTS = ("timeout", "gloo_timeout", "watchdog_stuck", "barrier_late", "barrier_reached", "counters", "dump_signal",
              "desync_late", "desync_joined", "horovod_missing", "horovod_ready")  # fmt: skip


class Claim(NamedTuple):
    """A finding, with the verdict that it supports where nothing timed out."""

    verdict: Verdict
    finding: Finding


class Log:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, event in enumerate(evidence.events):
            self._places[event.kind].append(place)
        self._order = {id(event): place for place, event in enumerate(evidence.events)}

    def of(self, *kinds: str) -> list[Event]:
        """In the order of the log."""
        return [self.evidence.events[p] for p in sorted(p for kind in kinds for p in self._places.get(kind, ()))]

    def errors(self, *roles: str) -> list[Event]:
        return [event for event in self.of("error") if event.values.get("role") in roles]

    def not_after(self, events: list[Event], others: list[Event], sign: int = 1) -> list[Event]:
        """Those of `events` that none of `others` precedes in their own file. Across files, order means nothing."""
        first: dict[str | None, float] = defaultdict(lambda: math.inf)
        for other in others:
            file = _file(other)
            first[file] = min(first[file], sign * self._order[id(other)])
        return [e for e in events if sign * self._order[id(e)] <= first[_file(e)]]

    def not_before(self, events: list[Event], others: list[Event]) -> list[Event]:
        return self.not_after(events, others, -1)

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
        said = self.of("timeout", "gloo_timeout", "barrier_reached", "counters", "peer_gone")
        said += [event for event in self.of("dump_signal") if "own" in event.values or self._has_arrived(event)]
        return set(ranks_of([*said, *self.errors("wait", "peer")]))

    @cached_property
    def blocked_at(self) -> int | None:
        """The first collective of the default group that a rank timed out in."""
        pending = (p for process in self.evidence.processes if process.history for p in process.history.pending)
        seqs = [p.seq for p in pending if p.group == DEFAULT_GROUP and p.seq]
        for event in self.of("dump_signal") if not seqs else ():
            done = max(number(event, "completed") or 0, 0)
            seqs += [done + 1] if "own" in event.values and (number(event, "enqueued") or 0) > done else []
        return min(seqs, default=None)

    def _has_arrived(self, dump_signal: Event) -> bool:
        """The first time-out signals every rank, including those whose own is a moment away."""
        return self.blocked_at is not None and (number(dump_signal, "enqueued") or 0) >= self.blocked_at

    @cached_property
    def size(self) -> int | None:
        """The world size, or else the number of ranks that the log shows there to be at least."""
        stated = (p.world_size for p in self.evidence.processes)
        said = [number(event, "world") for event in self.of("world", "member_started", "store_passed")]
        ended = {(e.host, e.values.get("pid") or e.rank) for e in self.of("exit", "stopped") if _is_worker(e)}
        highest = max((event.rank for event in self.evidence.events if event.rank is not None), default=-1)
        size = max(highest + 1, len({key for _, key in ended}), *filter(None, [*stated, *said]))
        return size if 0 < size <= MAX_RANKS else None

    @cached_property
    def size_is_stated(self) -> bool:
        return any(p.world_size for p in self.evidence.processes) or bool(self.of("stopped"))


def _file(event: Event) -> str | None:
    return event.quote.file if event.quote else None


def _is_worker(event: Event) -> bool:
    return "pid" in event.values or "index" in event.values


def number(event: Event, name: str) -> int | None:
    """Saved evidence may hold any text here."""
    value = event.values.get(name, "")
    return int(value) if value.removeprefix("-").isdecimal() and len(value) < 30 else None


def listed_ranks(text: str) -> tuple[int, ...]:
    parts = (part.strip() for part in text.split(","))
    return tuple(sorted({int(part) for part in parts if part.isdecimal() and len(part) < 7}))


def ranks_of(events: Iterable[Event]) -> tuple[int, ...]:
    return tuple(sorted({event.rank for event in events if event.rank is not None}))


def who(ranks: Iterable[int], otherwise: str = "A rank") -> str:
    ranks = tuple(ranks)
    return name_ranks(ranks).capitalize() if ranks else otherwise


def lone_silent(log: Log) -> tuple[int, ...]:
    """The one rank that does not say it waited, where all the others, and at least two, do."""
    silent = silent_ranks(log, log.waiting)
    return tuple(silent) if len(silent) == 1 < len(log.waiting) and not log.of("folded") else ()


def silent_ranks(log: Log, waiting: set[int]) -> set[int]:
    return set(range(min(log.size or 0, len(waiting) + _MAX_SILENT))) - waiting


def quoted(quote: Quote) -> str:
    return f"{quote.file}:{quote.line}: {quote.text}"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:g} s"
