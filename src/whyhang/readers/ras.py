"""The events in a report of NCCL's RAS service (`ncclras`).

RAS numbers ranks within a communicator (`values["comm_rank"]`), so `Event.rank` is set only for a communicator that
spans the job.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from whyhang.knowledge.events import EventType, ras
from whyhang.model import Event
from whyhang.readers.ras_tokens import Communicator, Member, read_json, read_text


class _Anomaly(NamedTuple):
    """Something that is wrong with one member."""

    type: EventType
    predicate: str
    """The event's text after the member's name."""
    values: dict[str, str]


def read_report(text: str) -> tuple[Event, ...]:
    """Return the events of a report in text or JSON, or none if it is no RAS report."""
    return tuple(event for _, event in locate_events(text))


def locate_events(text: str) -> list[tuple[int, Event]]:
    """Return the events, each after the offset in `text` that it was read from."""
    report = read_text(text)
    communicators = report.communicators + read_json(text)
    world_size = max(report.least_world_size, _least_world_size(communicators))

    located = []
    for communicator in communicators:
        spans_job = communicator.size in (world_size, None)
        for member, anomaly in _anomalies(communicator):
            located.append((member.offset, _event(anomaly, member, communicator, spans_job=spans_job)))
    if located:
        return located

    for communicator in communicators:
        if communicator.is_answering:
            all_well = "NCCL RAS: every rank answers and has launched the same collectives. A hung job can read so too."
            return [(communicator.offset, Event(ras.RAS_OK.name, all_well))]
    return []


def _least_world_size(communicators: list[Communicator]) -> int:
    processes: set[tuple[str | None, ...]] = set()
    largest = 0
    for communicator in communicators:
        largest = max(largest, communicator.size or 0)
        processes.update(
            (member.host, member.pid, member.gpu) for member in communicator.members.values() if member.pid
        )
    return max(largest, len(processes))


def _anomalies(communicator: Communicator) -> Iterator[tuple[Member, _Anomaly]]:
    members = communicator.members.values()
    statuses_tell = len({member.status for member in members}) > 1 or not communicator.is_answering
    counts = {op: _Counts(op, tally) for op, tally in communicator.tallies.items()}
    for member in members:
        if member.is_missing and member.is_dead:
            yield member, _Anomaly(ras.RAS_MISSING, "is considered dead", {"dead": "yes"})
        elif member.is_missing:
            yield member, _Anomaly(ras.RAS_MISSING, "does not answer", {})
        if member.has_error:
            yield member, _Anomaly(ras.RAS_ERROR, "reports an NCCL error", {})
        if member.status and statuses_tell:
            predicate = f"has status {member.status}, unlike others"
            yield member, _Anomaly(ras.RAS_STATUS, predicate, {"status": member.status})
        for op, launched in member.launched.items():
            anomaly = counts[op].compare(launched) if op in counts else None
            if anomaly:
                yield member, anomaly


class _Counts:
    """How many operations of one type a communicator's ranks have launched."""

    def __init__(self, op: str, ranks_by_count: Counter[int]) -> None:
        self._op = op
        self._ranks_by_count = ranks_by_count
        self._highest = max(ranks_by_count)
        self._commonest = max(ranks_by_count, key=lambda count: (ranks_by_count[count], count))

    def compare(self, launched: int) -> _Anomaly | None:
        """Return what is wrong with a rank that has launched so many: it is behind some, or ahead of most."""
        if launched < self._highest:
            return self._anomaly(ras.RAS_BEHIND, launched, self._highest)
        if launched > self._commonest:
            return self._anomaly(ras.RAS_AHEAD, launched, self._commonest)
        return None

    def _anomaly(self, event_type: EventType, own: int, theirs: int) -> _Anomaly:
        predicate = (
            f"has launched {own} {self._op} operations, where {self._ranks_by_count[theirs]} other(s) have {theirs}"
        )
        return _Anomaly(event_type, predicate, {"op": self._op, "count": str(own), "others": str(theirs)})


def _event(anomaly: _Anomaly, member: Member, communicator: Communicator, *, spans_job: bool) -> Event:
    name = "a process" if member.rank is None else f"rank {member.rank}"
    if not spans_job:
        name += f" of communicator {communicator.name}"
    if member.pid:
        name += f" (process {member.pid} on {member.host}, GPU {member.gpu})"

    identity = {
        "comm": communicator.name,
        "size": communicator.size,
        "comm_rank": member.rank,
        "pid": member.pid,
        "gpu": member.gpu,
    }
    known = {key: str(value) for key, value in identity.items() if value not in (None, "")}
    return Event(
        kind=anomaly.type.name,
        text=f"NCCL RAS: {name} {anomaly.predicate}.",
        rank=member.rank if spans_job else None,
        host=member.host,
        values=anomaly.values | known,
    )
