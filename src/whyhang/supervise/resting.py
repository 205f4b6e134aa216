"""When to capture a job that rests: a server with no request, or a notebook between cells. It may rest for months."""

import time
from collections.abc import Mapping

from whyhang.collect import procfs
from whyhang.collect.probe_files import Status
from whyhang.collect.sockets import read_sockets
from whyhang.knowledge.programs import is_a_helper
from whyhang.model import Evidence
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.time_out_tracker import TEARDOWN_S

_SHORTEST_PAUSE_S = 2.0
_SHARE_OF_THE_REST = 1 / 2
_SHARE_OF_PATIENCE = 1 / 2
"""Only a capture shows some stalls that end a rest, and those are noticed up to this much later."""
_LONGEST_WITHOUT_A_CAPTURE_S = 3600.0


class Rest:
    """The rests of one job.

    Where the job is an engine and nothing else, its counters tell of each request that the engine has accepted. One
    that is stuck before then shows on the server's sockets. So while both are still, it is hardly captured at all.
    """

    def __init__(self) -> None:
        self._began_at: float | None = None
        self._captured_at = 0.0
        self._engine_pids: set[int] = set()
        """The processes whose counters tell all, or none if the job has any other."""
        self._server_pids: list[int] = []
        self._traffic: dict[str, int] = {}
        self._with_requests: set[int] = set()
        self._last: Assessment | None = None
        """The last capture of a rest in which ranks waited for a request, in an operation that can time out."""
        self._ended_at: float | None = None
        """The wall time at which that rest was seen to have ended."""

    @property
    def goes_on(self) -> bool:
        return self._began_at is not None

    def end(self) -> None:
        if self.goes_on:
            self._ended_at = time.time()
        self._began_at = None

    def that_timed_out(self, final_capture: Evidence) -> Assessment | None:
        """Return the last capture of the rest, if the job has ended because that outlasted an operation's time-out."""
        from whyhang.supervise.endings import ended_in_a_time_out, timed_out_before

        if self._last is None:
            return None
        if self._ended_at is None:
            return self._last if ended_in_a_time_out(self._last.own, final_capture) else None
        has_got_over_it = (final_capture.taken_at or 0) - self._ended_at > TEARDOWN_S
        return self._last if timed_out_before(self._last.own, self._ended_at) and not has_got_over_it else None

    def note_capture(self, assessment: Assessment, statuses: Mapping[int, Status]) -> None:
        """Take note of a capture that has found the job at rest."""
        capture = assessment.own
        has_an_engine = any(process.serving for process in capture.processes)
        has_waiters = any(process.pending for process in capture.processes)
        self._last = assessment if has_waiters and not has_an_engine else None
        self._ended_at = None
        self._captured_at = time.monotonic()
        self._begin(statuses)
        self._server_pids = [one.pid for one in capture.processes if one.pid and one.serving and one.serving.accepted]
        tell_all = bool(self._server_pids) and _has_only_counted_processes(capture, statuses)
        self._engine_pids = set(statuses) if tell_all else set()
        self._traffic = _traffic_of(self._server_pids) if tell_all else {}

    def spares_a_capture(self, statuses: Mapping[int, Status]) -> bool:
        """Whether the counters show a rest well enough to put off the capture that is due. If so, it goes on."""
        if not self._counters_show_rest(statuses):
            return False
        if not self.goes_on:
            self._begin(statuses)
            return True
        is_recent = time.monotonic() - self._captured_at < _LONGEST_WITHOUT_A_CAPTURE_S
        return is_recent and _traffic_of(self._server_pids) == self._traffic

    def pause_s(self, statuses: Mapping[int, Status], patience_s: float) -> float:
        """Return the time until the next capture is due."""
        longest_s = patience_s * _SHARE_OF_PATIENCE
        if self._counters_show_rest(statuses):
            return longest_s
        rested_s = 0 if self._began_at is None else time.monotonic() - self._began_at
        return min(max(rested_s * _SHARE_OF_THE_REST, _SHORTEST_PAUSE_S), longest_s)

    def is_disturbed(self, statuses: Mapping[int, Status]) -> bool:
        """Whether a process has been given something to do since the rest was last seen."""
        return not _with_requests(statuses) <= self._with_requests

    def _begin(self, statuses: Mapping[int, Status]) -> None:
        if self._began_at is None:
            self._began_at = time.monotonic()
        self._with_requests = _with_requests(statuses)

    def _counters_show_rest(self, statuses: Mapping[int, Status]) -> bool:
        is_the_same_job = bool(self._engine_pids) and statuses.keys() == self._engine_pids
        return is_the_same_job and all(status.has_requests is False for status in statuses.values())


def _with_requests(statuses: Mapping[int, Status]) -> set[int]:
    return {pid for pid, status in statuses.items() if status.has_requests}


def _has_only_counted_processes(capture: Evidence, statuses: Mapping[int, Status]) -> bool:
    """Whether every process has counters, but for libraries' helpers and the shells that started the others."""
    living = [process for process in capture.processes if process.state != "exited"]
    parents = {process.parent for process in living}
    for process in living:
        is_a_shell = not process.python and process.pid in parents
        if process.pid not in statuses and not is_a_shell and not is_a_helper(process):
            return False
    return True


def _traffic_of(pids: list[int]) -> dict[str, int]:
    """Return the bytes that each open socket of these processes has moved."""
    sockets = read_sockets()
    names = [name for pid in pids for name in procfs.descriptors(pid).values() if name.startswith("socket:")]
    return {name: sockets[name].moved if name in sockets else 0 for name in names}
