"""Logs in which the ranks can be compared: by torch's and Horovod's own reports, and by NCCL's line for each call."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from whyhang.analysis.event_log import FailureSignal, Log, line_of, ranks_of, signal_from
from whyhang.knowledge.events import SignalType
from whyhang.knowledge.events.comparisons import (
    BARRIER_LATE,
    BARRIER_REACHED,
    CALLS_DIFFER,
    CALLS_LAG,
    DESYNC_JOINED,
    DESYNC_LATE,
    FINGERPRINT,
    HOROVOD_DIFFERS,
    HOROVOD_LATE,
    HOROVOD_MISSING,
    HOROVOD_READY,
    HOROVOD_STALLED,
)
from whyhang.knowledge.events.nccl import COMM
from whyhang.knowledge.events.torch import TIMEOUT
from whyhang.model import CollectiveId, Event, Fact

_MAX_GROUPS_SHOWN = 4
_MAX_RANK_DIGITS = 6
"""A longer number in a list of ranks is garbled."""
_RANK_BEFORE_ITS_TENSORS = re.compile(r"(\d+)!?:\s?\[")
"""Matches an entry of Horovod's list of ranks, such as `1: [tensor, ...]`."""


class _Launch(NamedTuple):
    """One call, as NCCL_DEBUG_SUBSYS=COLL logs it."""

    operation: str
    elements: str
    dtype: str
    line_number: str

    @property
    def call(self) -> tuple[str, str, str]:
        """The parts that must be equal on all ranks."""
        return self.operation, self.elements, self.dtype


def fingerprints(log: Log) -> Iterator[FailureSignal]:
    """Yield the mismatch that torch's debug mode reports. Each rank names itself first, so only a majority tells."""
    events = log.of(FINGERPRINT)
    if not events:
        return
    # A rank's view of a peer's call may lack its shape, or be garbage; its view of its own, printed first, is whole.
    first_on_each_line = {line_of(event): event for event in reversed(events)}
    by_member = {event.values.get("member"): event for event in [*events, *first_on_each_line.values()]}
    by_call: dict[Hashable, list[Event]] = defaultdict(list)
    for event in by_member.values():
        call = tuple(event.values.get(name) for name in ("op", "shape", "dtype", "seq"))
        by_call[call].append(event)

    groups = sorted(by_call.values(), key=len)
    is_one_against_many = len(groups) == 2 and len(groups[0]) == 1 and len(groups[1]) > 1
    outlier = ranks_of(groups[0]) if is_one_against_many else ()
    parts = [Fact("fingerprint_of", ranks_of(group), events=group) for group in groups[:_MAX_GROUPS_SHOWN]]
    summary = Fact(FINGERPRINT.name, outlier, parts=parts, events=events)
    yield FailureSignal(FINGERPRINT, [summary], outlier, waiting=ranks_of(groups[1]) if outlier else ())


def late_ranks(log: Log) -> Iterator[FailureSignal]:
    """Yield the ranks that torch's desync report, its monitored barrier or Horovod's stall check name as late."""
    late = log.of(DESYNC_LATE)
    joined = log.of(DESYNC_JOINED)
    # Where ranks are stuck in the collective before, those that finished it are not the laggards.
    if late and all(event.values.get("seq") == late[0].values.get("seq") for event in joined):
        events = [late[0], *joined[:1], *log.of(TIMEOUT)[:1]]
        yield _late(log, DESYNC_LATE, ranks=_ranks_listed_in(late[0]), events=events)
    if late := log.of(BARRIER_LATE):
        events = [late[-1], *log.of(BARRIER_REACHED)[:1]]
        yield _late(log, BARRIER_LATE, ranks=_ranks_listed_in(late[-1]), events=events)
    if events := log.of(HOROVOD_MISSING, HOROVOD_READY):
        yield _horovod_stall(log, events)


def _horovod_stall(log: Log, events: list[Event]) -> FailureSignal:
    """Return what Horovod's lists show. For each tensor, it lists the ranks that are missing or that are ready."""
    missing_lists = {_ranks_listed_in(event) for event in log.of(HOROVOD_MISSING)}
    ready_lists = {_ranks_listed_in(event) for event in log.of(HOROVOD_READY)}
    highest = max((rank for ranks in missing_lists | ready_lists for rank in ranks), default=0)
    everyone = set(range(max(log.size or 0, highest + 1)))
    for ready in ready_lists:
        missing_lists.add(tuple(sorted(everyone - set(ready))))
    absent = {rank for ranks in missing_lists for rank in ranks}

    if len(missing_lists) > 1 or absent == everyone:
        return signal_from(HOROVOD_DIFFERS, events)
    if not absent or (ready_lists and len(absent) > 1):
        return signal_from(HOROVOD_STALLED, events)
    return _late(log, HOROVOD_LATE, ranks=tuple(sorted(absent)), events=events)


def _ranks_listed_in(event: Event) -> tuple[int, ...]:
    entries = _RANK_BEFORE_ITS_TENSORS.findall(event.values.get("block", ""))
    if not entries:
        entries = [entry.strip() for entry in event.values.get("ranks", "").split(",")]
    return tuple(sorted({int(entry) for entry in entries if entry.isdecimal() and len(entry) <= _MAX_RANK_DIGITS}))


def _late(log: Log, signal_type: SignalType, *, ranks: tuple[int, ...], events: list[Event]) -> FailureSignal:
    """Return a signal that accuses `ranks`, unless the log shows that they are numbered within a subgroup."""
    for event in log.time_outs:
        if event.rank is not None and event.number("member") not in (None, event.rank):
            found = signal_from(signal_type, events, ranks, more_facts=[Fact("numbered_in_group")])
            return found._replace(points_at=())
    return signal_from(signal_type, events, ranks)


def _communicators_with_calls(log: Log) -> list[Event]:
    return [event for event in log.of(COMM) if "recent" in event.values]


def _launches(communicator: Event) -> dict[int, _Launch]:
    """Return a communicator's latest calls by their numbers, which start at 1."""
    entries = communicator.values.get("recent", "").split()
    first_seq = (communicator.number("issued") or 0) - len(entries) + 1
    launches = {}
    for seq, entry in enumerate(entries, first_seq):
        parts = entry.split(":")
        if len(parts) == len(_Launch._fields):
            launches[seq] = _Launch(*parts)
    return launches


def launched(log: Log, divergence: CollectiveId | None) -> list[Fact]:
    """Return what the ranks launched where they diverge, the rarest call first, or else how many calls each launched.

    NCCL_DEBUG_SUBSYS=COLL says what was launched, and not what finished.
    """
    communicators = _communicators_with_calls(log)
    if divergence is None:
        first_by_count = {event.values.get("issued"): event for event in reversed(communicators)}
        shown = list(first_by_count.values())[:_MAX_GROUPS_SHOWN]
        return [Fact("launch_count", ranks_of([event]), events=[event]) for event in shown]

    by_call: dict[Hashable, list[Event]] = defaultdict(list)
    for event in communicators:
        launch = _launches(event).get(divergence.seq)
        is_of_the_group = not divergence.group or event.values.get("id", divergence.group) == divergence.group
        if launch and is_of_the_group:
            by_call[launch.call].append(event)
    facts = []
    for first, *others in sorted(by_call.values(), key=len)[:_MAX_GROUPS_SHOWN]:
        fact = Fact(
            "launched",
            ranks_of([first]),
            number=divergence.seq - 1,
            total=len(others) or None,
            names=list(_launches(first)[divergence.seq]),
            events=[first],
        )
        facts.append(fact)
    return facts


def unranked_calls(log: Log) -> Iterator[FailureSignal]:
    """Yield how NCCL's calls differ in an excerpt without the start-up lines, which has pids but no ranks."""
    communicators = _communicators_with_calls(log)
    if log.time_outs or not _are_of_one_group(communicators):
        return
    calls_by_seq: dict[int, set[Hashable]] = defaultdict(set)
    for event in communicators:
        for seq, launch in _launches(event).items():
            calls_by_seq[seq].add(launch.call)

    diverges_at = min((seq for seq, calls in calls_by_seq.items() if len(calls) > 1), default=None)
    if diverges_at:
        summary = Fact(CALLS_DIFFER.name, number=diverges_at - 1)
        yield FailureSignal(CALLS_DIFFER, [summary, *launched(log, CollectiveId("", diverges_at))])
    elif len({event.values.get("issued") for event in communicators}) > 1:
        furthest_behind = min(communicators, key=lambda event: event.number("issued") or 0)
        yield signal_from(CALLS_LAG, [furthest_behind], more_facts=launched(log, None))


def _are_of_one_group(communicators: list[Event]) -> bool:
    """Whether several processes without ranks have one communicator each, all of one size that holds them all."""
    sizes = {event.number("size") for event in communicators}
    if len(sizes) != 1:
        return False
    unranked = (event for event in communicators if event.rank is None and "counted" in event.values)
    processes = {(event.host, event.values.get("pid")) for event in unranked}
    return len(processes) == len(communicators) and 1 < len(processes) <= (sizes.pop() or 0)
