"""`--on-hang restart`: whether a job that hung gets another try."""

from whyhang.supervise.hang_history import HangRecord
from whyhang.supervise.policy import on_stopped

_GIVEN_UP = {
    "nodes": "One node cannot restart the others: exiting with 124, for the scheduler to requeue the job.",
    "same": "The same hang came back at the same step, so restarting is given up.",
    "limit": "Restarting is given up: --max-restarts is {}.",
}


class Restarts:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._hangs: list[HangRecord] = []
        self.notes: list[str] = []
        """A sentence on each restart, for every later report."""

    @property
    def count(self) -> int:
        return len(self._hangs)

    def decide(self, hang: HangRecord, spans_nodes: bool, evidence_at: str) -> tuple[bool, str]:
        """Return whether to start again, and what to tell the user."""
        keys = [record.key for record in (*self._hangs, hang)]
        action = on_stopped(keys, self._limit, spans_nodes)
        if action != "restart":
            return False, _GIVEN_UP[action].format(self._limit)
        self._hangs.append(hang)
        self.notes.append(f"The job was restarted after a hang at {hang.when} ({hang.where}): see {evidence_at}")
        return True, f"Starting it again (restart {self.count} of {self._limit})."
