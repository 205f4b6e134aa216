"""Which side threads have drawn a batch between two samples of one stall."""

from collections.abc import Mapping

from whyhang.collect.probe_files import Snapshot


class SideBatches:
    def __init__(self) -> None:
        self._counts: dict[int, dict[int, int]] = {}
        self.fetchers: dict[int, list[int]] = {}
        """By pid, the `ident` of each."""

    def note(self, snapshots: Mapping[int, Snapshot]) -> None:
        self.fetchers = {}
        for pid, snapshot in snapshots.items():
            before = self._counts.get(pid, snapshot.side_batches)
            self._counts[pid] = snapshot.side_batches
            if grown := [ident for ident, count in snapshot.side_batches.items() if count > before.get(ident, 0)]:
                self.fetchers[pid] = grown
