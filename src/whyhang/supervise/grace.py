"""How long a job that was asked to end is waited for. It has no clock and does no I/O."""

from collections.abc import Collection, Mapping

from whyhang.supervise.effort import Effort

HUNG_GRACE_S = 5.0
"""The default for a job that was found hung."""
SIGNALLED_GRACE_S = 30.0
"""The default for what a signal leaves of a job that nothing is known against."""
_UNCLEAR_GRACES = 12
"""Gathering, serialising or syncing a checkpoint looks like a spin. It gets this many graces between two writes."""
_SPINNING_GRACES = 2
"""And this many, in a process that was doing the same while the job hung."""


class Grace:
    """It runs down while nothing works."""

    def __init__(self, seconds: float, spinning: Collection[int] = ()) -> None:
        """`spinning` are the pids that computed, or waited for a disk, while the job hung."""
        self.seconds, self._spinning = seconds, spinning
        self.idle_s = self._unsaved_s = 0.0

    @property
    def is_over(self) -> bool:
        return self.idle_s >= self.seconds

    def note(self, passed_s: float, efforts: Mapping[int, Effort]) -> list[int]:
        """Returns the pids that are worth waiting for, with those that save first."""
        saving = [pid for pid, effort in efforts.items() if effort == Effort.SAVING]
        self._unsaved_s = 0.0 if saving else self._unsaved_s + passed_s
        working = saving + [pid for pid, effort in efforts.items() if effort == Effort.UNCLEAR and self._trusts(pid)]
        self.idle_s = 0.0 if working else self.idle_s + passed_s
        return working

    def _trusts(self, pid: int) -> bool:
        return self._unsaved_s < self.seconds * (_SPINNING_GRACES if pid in self._spinning else _UNCLEAR_GRACES)
