"""How long a job that was asked to end is waited for. It has no clock and does no I/O."""

from collections.abc import Collection, Mapping

from whyhang.supervise.effort import Effort

HUNG_GRACE_S = 5.0
"""The default for a job that was found hung."""
SIGNALLED_GRACE_S = 30.0
"""The default for what a signal leaves of a job that nothing is known against."""
_UNCLEAR_GRACES = 12
"""How many graces unclear work gets between two writes. Gathering, serialising or syncing looks like a spin."""
_SPINNING_GRACES = 2
"""How many graces unclear work gets in a process that was doing the same while the job hung."""


class Grace:
    """The time between TERM and KILL. It runs down only while nothing works."""

    def __init__(self, seconds: float, spinning: Collection[int] = ()) -> None:
        """Start a grace. `spinning` are the pids that computed, or waited for a disk, while the job hung."""
        self.seconds = seconds
        self.idle_s = 0.0
        self._spinning = spinning
        self._since_saving_s = 0.0

    @property
    def is_over(self) -> bool:
        return self.idle_s >= self.seconds

    def renew(self) -> None:
        """Give idle processes the whole grace again. Unclear work gets no more time by this."""
        self.idle_s = 0.0

    def note(self, passed_s: float, efforts: Mapping[int, Effort]) -> list[int]:
        """Count the time that has passed. Return the pids that are worth waiting for, with those that save first."""
        saving = [pid for pid, effort in efforts.items() if effort == Effort.SAVING]
        self._since_saving_s = 0.0 if saving else self._since_saving_s + passed_s
        unclear = [pid for pid, effort in efforts.items() if effort == Effort.UNCLEAR and self._may_yet_save(pid)]
        working = saving + unclear
        self.idle_s = 0.0 if working else self.idle_s + passed_s
        return working

    def _may_yet_save(self, pid: int) -> bool:
        graces = _SPINNING_GRACES if pid in self._spinning else _UNCLEAR_GRACES
        return self._since_saving_s < self.seconds * graces
