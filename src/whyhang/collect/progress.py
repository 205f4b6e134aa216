"""Following the probes' counters: all that is read while a job is healthy."""

import os
import time
from collections.abc import Mapping

from whyhang.collect.probe_files import Facts, ProbeFolder, Status

_MAX_FAILURES_KEPT = 32
"""How many failed processes that are no ranks keep their files, so that a long run's folder does not grow for ever."""
_AT_START = Status(steps=0, batches=0, iterations=0, collectives=0)


class Progress:
    """The counters of a job's probes, and whether they have advanced."""

    def __init__(self, probes: ProbeFolder) -> None:
        self._probes = probes
        self.statuses: dict[int, Status] = {}
        """The latest counters, by pid."""
        self._marked: dict[int, Status] = {}
        self._unwritten: dict[int, str] = {}
        self._first_seen_at: dict[int, float] = {}
        self._ended_at: dict[int, float] = {}

    @property
    def step(self) -> int | None:
        """The step of the slowest process that has made any."""
        return min((status.steps for status in self.statuses.values() if status.steps), default=None)

    def advanced(self, doubt: bool = False) -> bool:
        """Whether a counter has grown since the last call.

        Gloo counts a collective that failed as complete, so `doubt` leaves out the processes that are failing.
        """
        has_advanced = self._advanced_unwritten()
        for pid in self._probes.pids("status"):
            self._first_seen_at.setdefault(pid, time.monotonic())
            before = self.statuses.get(pid, _AT_START)
            now = self._probes.status(pid)
            if now is None or now == before:
                continue
            self.statuses[pid] = now
            has_grown = now.iterations > before.iterations or now.collectives > before.collectives
            if has_grown and not (doubt and _has_failed(self._probes.facts(pid))):
                has_advanced = True
        return has_advanced

    def _advanced_unwritten(self) -> bool:
        """Whether a probe that cannot write shows a new count.

        A probe tries to write only when its counters change, so the first count that it shows is progress too.
        """
        counts = self._probes.unwritten_counts()
        has_advanced = any(count != self._unwritten.get(pid) for pid, count in counts.items())
        self._unwritten.update(counts)
        return has_advanced

    def mark(self) -> None:
        """Remember the counters, for `iterated_since_mark`."""
        self._marked = dict(self.statuses)

    def iterated_since_mark(self) -> bool:
        """Whether any process has finished a batch or a step since `mark`.

        A failing process counts too: unlike a collective, a batch or a step that fails is not counted as done.
        """
        self.advanced()
        return any(now.iterations > self._marked.get(pid, _AT_START).iterations for pid, now in self.statuses.items())

    def newly_ended(self) -> list[int]:
        """Return the pids of the probed processes that have gone since the last call."""
        ended = [pid for pid in self._first_seen_at if pid not in self._ended_at and not exists(pid)]
        now = time.monotonic()
        for pid in ended:
            self._ended_at[pid] = now
        return ended

    def sweep(self) -> None:
        """Drop the files of processes that ended and cannot matter: workers, and the ranks of an earlier launch."""
        pids = {*self._probes.pids("facts"), *self._first_seen_at}
        gone = {pid: self._probes.facts(pid) for pid in sorted(pids) if not exists(pid)}
        if not gone:
            return
        workers = [pid for pid, facts in gone.items() if facts is None or facts.rank is None]
        failed_workers = [pid for pid in workers if _has_failed(gone[pid])]
        troubled_workers = [pid for pid in workers if _had_an_error(gone[pid])]
        unneeded = set(workers) - {*failed_workers[-_MAX_FAILURES_KEPT:], *troubled_workers[-_MAX_FAILURES_KEPT:]}
        for pid in unneeded | self._of_earlier_launches(gone):
            self._probes.forget(pid)
            for table in (self.statuses, self._unwritten, self._first_seen_at, self._ended_at):
                table.pop(pid, None)

    def _of_earlier_launches(self, gone: Mapping[int, Facts | None]) -> set[int]:
        """Return those of the processes that belong to a launch before that of the living ranks."""
        launched_at = 0.0
        came_at = 0.0
        for pid, first_seen_at in self._first_seen_at.items():
            facts = None if pid in gone else self._probes.facts(pid)
            if facts and facts.rank is not None:
                launched_at = max(launched_at, first_seen_at)
                came_at = max(came_at, facts.came_at)
        earlier = set()
        for pid, facts in gone.items():
            ended_earlier = pid in self._ended_at and self._ended_at[pid] < launched_at
            # That is not enough: a rank that dies as it starts can be seen to end before its own peers are first seen.
            joined_earlier = facts is not None and facts.joined and facts.joined_at < came_at
            if ended_earlier and joined_earlier:
                earlier.add(pid)
        return earlier


def exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _had_an_error(facts: Facts | None) -> bool:
    return facts is not None and bool(facts.errors)


def _has_failed(facts: Facts | None) -> bool:
    return facts is not None and facts.has_failed
