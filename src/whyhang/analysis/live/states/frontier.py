"""How far the members of each group have come, and whose records have fallen behind what their peers finished."""

import functools
from typing import NamedTuple

from whyhang.model import Call, GroupLog, History, Pending, Process
from whyhang.model.history import SYNCHRONOUS_BACKENDS

ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
"""The collectives that one member can finish without the others."""
_MAY_FINISH_ALONE = ROOTED | {"coalesced"}
"""The rooted collectives, and a batch of calls, which may hold any."""
_BYTES_PER_CALL = 2
"""The size of each entry of `GroupLog.recent`."""


class RankRecord(NamedTuple):
    """One rank's record of one group."""

    history: History
    log: GroupLog

    @property
    def issued(self) -> int:
        """The number of the last collective that the rank has issued."""
        return self.log.issued or 0

    @property
    def completed(self) -> int:
        """The number up to which its collectives are known to have finished."""
        return self.log.completed or 0

    @property
    def oldest_kept(self) -> int:
        """The number of the oldest collective whose call is still on record."""
        return self.issued - len(self.log.recent) // _BYTES_PER_CALL + 1

    def call(self, seq: int) -> Call | None:
        return self.history.call_at(self.log, seq)


class Frontier:
    """The records of all ranks, compared group by group."""

    def __init__(self, ranks: dict[int, Process]) -> None:
        self._ranks = ranks
        self._leaders: dict[str, RankRecord | None] = {}

    def records(self, group: str) -> dict[int, RankRecord]:
        """Return, by rank, the records of a group's members whose numbers are known."""
        return self._records.get(group, {})

    @functools.cached_property
    def _records(self) -> dict[str, dict[int, RankRecord]]:
        groups: dict[str, dict[int, RankRecord]] = {}
        for rank, process in self._ranks.items():
            if process.history is None:
                continue
            for log in process.history.groups:
                if log.issued is not None:
                    groups.setdefault(log.name, {})[rank] = RankRecord(process.history, log)
        return {group: _without_inflated_counts(records) for group, records in groups.items()}

    @functools.cached_property
    def _last_issued(self) -> dict[str, int]:
        return {group: _highest_with_entries(records) or 0 for group, records in self._records.items()}

    @functools.cached_property
    def _histories(self) -> list[History]:
        return [process.history for process in self._ranks.values() if process.history]

    def is_behind(self, history: History) -> bool:
        """Whether a peer has issued a collective that this rank has not."""
        return any(log.issued is not None and log.issued < self._last_issued[log.name] for log in history.groups)

    @functools.cached_property
    def is_level(self) -> bool:
        """Whether no rank is behind another."""
        return not any(self.is_behind(history) for history in self._histories)

    def leader(self, group: str) -> RankRecord | None:
        """Return the member that has finished the most, where devices run the group's collectives."""
        if group not in self._leaders:
            records = self.records(group).values()
            on_devices = [record for record in records if record.log.backend not in SYNCHRONOUS_BACKENDS]
            self._leaders[group] = max(
                on_devices, key=lambda record: (record.completed, len(record.log.recent)), default=None
            )
        return self._leaders[group]

    def finished_elsewhere(self, pending: Pending) -> RankRecord | None:
        """Return a member that has finished this collective, which it could not have done alone."""
        leader = self.leader(pending.group)
        if leader is None or pending.seq is None or pending.call.op in _MAY_FINISH_ALONE:
            return None
        return leader if leader.completed >= pending.seq else None

    def unrecorded(self, history: History) -> Pending | None:
        """Return a collective that a peer finished, so that this rank made it too, but after its records end."""
        for log in history.groups:
            leader = self.leader(log.name) if log.recent else None
            if leader is None or log.issued is None or leader.completed <= log.issued:
                continue
            call = leader.call(log.issued + 1) or leader.call(leader.completed)
            if call and call.op not in _MAY_FINISH_ALONE:
                return Pending(log.name, call, log.issued + 1)
        return None

    @functools.cached_property
    def is_blurred(self) -> bool:
        """Whether half of the records or more end early, so that they were taken one by one while the job advanced."""
        ending_early = sum(self.unrecorded(history) is not None for history in self._histories)
        return ending_early > 0 and ending_early >= len(self._histories) / 2


def _highest_with_entries(records: dict[int, RankRecord]) -> int | None:
    """Return the highest number that a member has issued, among those that have calls on record."""
    return max((record.issued for record in records.values() if record.log.recent), default=None)


def _without_inflated_counts(records: dict[int, RankRecord]) -> dict[int, RankRecord]:
    """Return a group's records without those whose number is above all that have entries.

    A Flight Recorder's number without entries comes from torch's status, which also counts sends and receives.
    """
    ceiling = _highest_with_entries(records)
    if ceiling is None:
        return records
    return {
        rank: record
        for rank, record in records.items()
        if record.issued <= ceiling or record.history.source != "flight_recorder"
    }
