"""How far the members of each group have come, and whose records have fallen behind what their peers finished."""

import functools
from typing import NamedTuple

from whyhang.model import Call, GroupLog, History, Pending, Process
from whyhang.model.history import SYNCHRONOUS_BACKENDS

ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
"""One member can finish these without the others."""


class RankRecord(NamedTuple):
    """One rank's record of one group."""

    history: History
    log: GroupLog

    def call(self, seq: int) -> Call | None:
        return self.history.call_at(self.log, seq)


class Frontier:
    def __init__(self, ranks: dict[int, Process]) -> None:
        self._ranks = ranks
        self._leaders: dict[str, RankRecord | None] = {}

    def views(self, group: str) -> dict[int, RankRecord]:
        """By rank, of the members whose numbers are known."""
        return self._views.get(group, {})

    @functools.cached_property
    def _views(self) -> dict[str, dict[int, RankRecord]]:
        groups: dict[str, dict[int, RankRecord]] = {}
        for rank, process in self._ranks.items():
            history = process.history
            for log in history.groups if history else ():
                if history and log.issued is not None:
                    groups.setdefault(log.name, {})[rank] = RankRecord(history, log)
        for views in groups.values():
            # A number without entries comes from torch's status, which also counts sends and receives.
            ceiling = max((view.log.issued or 0 for view in views.values() if view.log.recent), default=None)
            for rank, (history, log) in list(views.items()):
                if ceiling is not None and (log.issued or 0) > ceiling and history.source == "flight_recorder":
                    del views[rank]
        return groups

    @functools.cached_property
    def _last_issued(self) -> dict[str, int]:
        return {
            group: max((view.log.issued or 0 for view in views.values() if view.log.recent), default=0)
            for group, views in self._views.items()
        }

    def is_behind(self, history: History) -> bool:
        """Whether a peer has issued a collective that this rank has not."""
        return any(log.issued is not None and log.issued < self._last_issued[log.name] for log in history.groups)

    @functools.cached_property
    def is_level(self) -> bool:
        return not any(self.is_behind(process.history) for process in self._ranks.values() if process.history)

    def leader(self, group: str) -> RankRecord | None:
        """The member that has finished the most, where devices run the group's collectives."""
        if group not in self._leaders:
            on_devices = (v for v in self.views(group).values() if v.log.backend not in SYNCHRONOUS_BACKENDS)
            self._leaders[group] = max(
                on_devices, key=lambda view: (view.log.completed or 0, len(view.log.recent)), default=None
            )
        return self._leaders[group]

    def finished_elsewhere(self, pending: Pending) -> RankRecord | None:
        """A member that has finished this collective, which it could not have done alone."""
        leader = self.leader(pending.group)
        if leader is None or pending.seq is None or pending.call.op in (*ROOTED, "coalesced"):
            return None
        return leader if (leader.log.completed or 0) >= pending.seq else None

    def unrecorded(self, history: History) -> Pending | None:
        """A collective that a peer finished, so that this rank made it too, but after its records end."""
        for log in history.groups:
            leader = self.leader(log.name) if log.recent else None
            if leader and log.issued is not None and (leader.log.completed or 0) > log.issued:
                call = leader.call(log.issued + 1) or leader.call(leader.log.completed or 0)
                if call and call.op not in (*ROOTED, "coalesced"):
                    return Pending(log.name, call, log.issued + 1)
        return None

    @functools.cached_property
    def is_blurred(self) -> bool:
        """So many ranks' records end early that they must have been taken one by one, while the job advanced."""
        histories = [process.history for process in self._ranks.values() if process.history]
        return 2 * sum(self.unrecorded(history) is not None for history in histories) >= max(len(histories), 1)
