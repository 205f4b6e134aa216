"""What the probe keeps of each backend of each group, and how its collectives are numbered in the journal."""

import collections
import sys
import time
from typing import Any, Deque, Optional

from .journal import JOURNAL
from .state import STATE

RING = 2000
FREE_CALLS = 30000
MAX_CALLS_A_SECOND = 300
"""A group on NCCL that has made more than `FREE_CALLS` and this many for each second of its life is journaled no more.

It would cost over 0.5% of the host's time. A call on gloo takes far longer than its record, and may end the job.
"""


class Log:
    """One backend of one group. Each numbers its collectives for itself."""

    def __init__(self, name: str, group: str, backend: str, trials: int) -> None:
        self.name = name
        self.group = group
        self.backend = backend
        self.trials = trials
        self._made_at = time.monotonic()
        self.issued = 0
        self.transfers = 0
        self.recent: Deque[Any] = collections.deque(maxlen=RING)
        self.used = False
        self.is_a_librarys = False
        """Whether a library makes these calls by itself, past torch."""
        self.open_call: Any = None
        """While a call that was only counted runs: its thread, time, record and arguments, and its tensor's place."""
        self.recorded = False
        """A Flight Recorder was seen to take one of its collectives, so we keep no more of them."""
        self.series = JOURNAL.series(name, backend)
        self.is_journaled = backend == "gloo" or backend.startswith("nccl")
        self.is_hooked = False
        """Whether a hook on the group journals the calls from C++, so that the journal misses none."""
        self.device: Optional[str] = None
        """In a group with several backends, a type of device that this one serves."""
        self.has_a_count = True
        """Whether torch says how many calls the backend has taken."""
        self.has_known_routes = True
        """Whether each transfer has named its peer and tag. After one from any source, they cannot be numbered."""

    def review_journal(self) -> None:
        """Stop the journal for good if its numbers may no longer be those of the peers, or if it costs too much."""
        reason = self._reason_to_stop() if self.is_journaled else None
        if reason:
            self.is_journaled = False
            STATE.note_journal_stop(reason)

    def _reason_to_stop(self) -> Optional[str]:
        if STATE.lost_count:
            return "join"
        if self.backend == "gloo":
            return None
        if STATE.captured_collectives:  # Nothing sees a graph's replays, and a peer may make the same calls one by one.
            return "graph"
        most_calls = FREE_CALLS + MAX_CALLS_A_SECOND * (time.monotonic() - self._made_at)
        return "rate" if self.series.count > most_calls else None

    def next_by_torchs_count(self, group: Any) -> Optional[int]:
        """Return the number of the next collective, 0 if unknown, or None if a hook makes it the same as ours.

        Torch counts the calls from C++ too.
        """
        if self.is_hooked:
            return None
        if not self.has_a_count:
            return 0
        try:
            backend = group if self.device is None else group._get_backend(sys.modules["torch"].device(self.device))
            count: int = backend._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):  # Torch 1.7 has no count, and a backend need not keep one.
            self.has_a_count = False
            return 0
        if self.backend == "gloo":  # It counts sends and receives too (torch 2.5 to 2.13).
            count -= self.transfers
        return max(count + 1, 0)
