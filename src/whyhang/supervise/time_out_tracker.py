"""Following a stall past a collective's time-out, after which a job that moves may only be being torn down."""

import logging

from whyhang.model import Evidence
from whyhang.supervise.assessment import Assessment

logger = logging.getLogger(__name__)

TEARDOWN_S = 90.0
"""How long a teardown may take. NCCL's watchdog may wait a minute for the ranks' dumps before it ends the process."""


class TimeOutTracker:
    """The time-outs of one stall. It has no clock, and loads the analysis only once there is a capture."""

    def __init__(self) -> None:
        self.last_in_time: Assessment | None = None
        """The last assessment before a time-out passed. Later captures show only how the job is torn down."""
        self._aborted_at: float | None = None

    @property
    def is_aborted(self) -> bool:
        """Whether the job has moved again after a collective on a GPU had timed out."""
        return self._aborted_at is not None

    def is_in_teardown(self, now: float) -> bool:
        """Whether progress is still no recovery. A job that outlasts its teardown has recovered."""
        return self._aborted_at is not None and now - self._aborted_at <= TEARDOWN_S

    def note_capture(self, previous: Assessment, capture: Evidence) -> None:
        """Keep the previous assessment if a time-out has passed since."""
        from whyhang.supervise.endings import reached_its_time_out

        if self.last_in_time is None and reached_its_time_out(previous.own, capture):
            self.last_in_time = previous

    def note_progress(self, latest: Assessment, now: float, wall_time: float) -> None:
        """Take progress for an abort if a collective on a GPU has timed out. `now` is by `time.monotonic`.

        In torch 2.16 the watchdog aborts the communicator first, so the hosts run on until it ends the process.
        """
        from whyhang.supervise.endings import timed_out_on_a_gpu

        if self._aborted_at is None and timed_out_on_a_gpu(latest.own, wall_time):
            logger.debug("Progress after a time-out on a GPU counts only if the job lives for %g s", TEARDOWN_S)
            self._aborted_at = now
            self.last_in_time = self.last_in_time or latest
