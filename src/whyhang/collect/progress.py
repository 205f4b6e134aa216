"""Following the probes' counters: all that is read while a job is healthy."""

import os
import time

from whyhang.collect.probe_files import Facts, ProbeFolder, Status

_MAX_FAILURES_KEPT = 32
_AT_START = Status(0, 0, 0, 0)


class Progress:
    def __init__(self, probes: ProbeFolder) -> None:
        self._probes = probes
        self.statuses: dict[int, Status] = {}
        self._marked: dict[int, Status] = {}
        self._unwritten: dict[int, str] = {}
        self._first_seen: dict[int, float] = {}
        self._ended: dict[int, float] = {}

    @property
    def step(self) -> int | None:
        return min((status.steps for status in self.statuses.values() if status.steps), default=None)

    def advanced(self, doubt: bool = False) -> bool:
        """Since the last call. Gloo counts a collective that failed as complete, so `doubt` leaves out the dying."""
        moved = self._advanced_unwritten()
        for pid in self._probes.pids("status"):
            self._first_seen.setdefault(pid, time.monotonic())
            before, now = self.statuses.get(pid, _AT_START), self._probes.status(pid)
            if now is not None and now != before:
                self.statuses[pid] = now
                grew = now.iterations > before.iterations or now.collectives > before.collectives
                moved |= grew and not (doubt and _failed(self._probes.facts(pid)))
        return moved

    def _advanced_unwritten(self) -> bool:
        """A probe tries to write only when its counters change, so the first count that it shows is progress too."""
        counts = self._probes.unwritten_counts()
        moved = not counts.items() <= self._unwritten.items()
        self._unwritten |= counts
        return moved

    def mark(self) -> None:
        self._marked = dict(self.statuses)

    def turned_since_mark(self) -> bool:
        """The dying count too: unlike a collective, a batch or a step that fails is not counted as done."""
        self.advanced()
        return any(now.iterations > self._marked.get(pid, _AT_START).iterations for pid, now in self.statuses.items())

    def newly_ended(self) -> list[int]:
        ended = [pid for pid in self._first_seen if pid not in self._ended and not exists(pid)]
        self._ended.update(dict.fromkeys(ended, time.monotonic()))
        return ended

    def sweep(self) -> None:
        """Drop the files of processes that ended and cannot matter: workers, and the ranks of an earlier launch."""
        pids = {*self._probes.pids("facts"), *self._first_seen}
        gone = {pid: self._probes.facts(pid) for pid in sorted(pids) if not exists(pid)}
        living = {pid: self._probes.facts(pid) for pid in self._first_seen if pid not in gone and gone}
        ranks = {pid: facts for pid, facts in living.items() if facts and facts.rank is not None}
        launch = max((self._first_seen[pid] for pid in ranks), default=0)
        came_at = max((facts.came_at for facts in ranks.values()), default=0)
        failures = [pid for pid, facts in gone.items() if _rank(facts) is None and _failed(facts)]
        for pid, facts in gone.items():
            # A rank that dies as it starts can be seen to end before its own peers are first seen.
            met_earlier = facts is not None and facts.joined and facts.joined_at < came_at
            superseded = met_earlier and self._ended.get(pid, launch) < launch
            if superseded or (_rank(facts) is None and pid not in failures[-_MAX_FAILURES_KEPT:]):
                self._probes.forget(pid)
                for table in (self.statuses, self._unwritten, self._first_seen, self._ended):
                    table.pop(pid, None)


def exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _rank(facts: Facts | None) -> int | None:
    return facts.rank if facts else None


def _failed(facts: Facts | None) -> bool:
    return facts is not None and any(error.fate == "fatal" for error in facts.errors)
