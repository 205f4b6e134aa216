"""Which threads, other than the one that trains, have drawn a batch between two samples of one stall."""

from collections.abc import Mapping

from whyhang.collect.probe_files import Snapshot


class SideBatches:
    def __init__(self) -> None:
        self._counts: dict[int, dict[int, int]] = {}
        """The `Snapshot.side_batches` of the last sample, by pid."""
        self.fetchers: dict[int, list[int]] = {}
        """The `ident` of each thread that has drawn a batch since the sample before, by pid."""

    def note(self, snapshots: Mapping[int, Snapshot]) -> None:
        """Compare the snapshots of a new sample with the last ones."""
        self.fetchers = {}
        for pid, snapshot in snapshots.items():
            before = self._counts.get(pid, snapshot.side_batches)
            self._counts[pid] = snapshot.side_batches
            fetchers = [ident for ident, count in snapshot.side_batches.items() if count > before.get(ident, 0)]
            if fetchers:
                self.fetchers[pid] = fetchers
