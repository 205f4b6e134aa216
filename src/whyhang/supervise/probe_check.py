"""Warning of a process that has shut the probe out, while there is still time to start the job again."""

import math
import time
from collections.abc import Collection

from whyhang.collect.unprobed import first_unprobed
from whyhang.supervise.outputs import say
from whyhang.supervise.tree import ProcessTree

# Listing the processes is not free, so the pause between two checks is a share of the job's age, within limits.
_SHORTEST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 60.0
_SHARE_BEFORE_TRAINING = 0.1
_SHARE_WHILE_TRAINING = 0.5


class ProbeCheck:
    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._began_at = time.monotonic()
        self._due_at = self._began_at + _SHORTEST_PAUSE_S

    def poll(self, training: Collection[int]) -> None:
        """Check if that is due, and warn once. `training` are the pids that the probe has seen train."""
        now = time.monotonic()
        if now < self._due_at:
            return
        share = _SHARE_WHILE_TRAINING if training else _SHARE_BEFORE_TRAINING
        pause_s = max((now - self._began_at) * share, _SHORTEST_PAUSE_S)
        self._due_at = now + min(pause_s, _LONGEST_PAUSE_S)
        unprobed = first_unprobed(self._tree.processes(), training)
        if unprobed:
            self._due_at = math.inf
            pid, why, remedy = unprobed
            say(f"Process {pid} runs torch without the probe: {why}. A report of a hang will have no history. {remedy}")
