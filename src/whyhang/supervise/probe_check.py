"""Warning of a process that has shut the probe out, while there is still time to start the job again."""

import time
from collections.abc import Collection

from whyhang.collect.unprobed import first_unprobed
from whyhang.supervise.outputs import say
from whyhang.supervise.tree import ProcessTree

_SOON_S, _RARELY_S = 1.0, 60.0


class ProbeCheck:
    def __init__(self, tree: ProcessTree) -> None:
        self._tree, self._began_at = tree, time.monotonic()
        self._due_at = self._began_at + _SOON_S

    def attend(self, training: Collection[int]) -> None:
        """Listing the processes is not free, so it is done ever less often."""
        if (now := time.monotonic()) < self._due_at:
            return
        age_s = now - self._began_at
        self._due_at = now + min(max(age_s / (2 if training else 10), _SOON_S), _RARELY_S)
        if found := first_unprobed(self._tree.processes(), training):
            self._due_at, (pid, why, remedy) = float("inf"), found
            say(f"Process {pid} runs torch without the probe: {why}. A report of a hang will have no history. {remedy}")
