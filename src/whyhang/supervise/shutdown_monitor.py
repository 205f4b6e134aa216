"""Watching a job that is on its way out: who is left, who still works, and whether the user will wait."""

import logging
import signal
import time
from collections.abc import Collection

from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress
from whyhang.model import Evidence, Thread
from whyhang.supervise.effort import BUSY_SHARE, Effort, EffortMeter
from whyhang.supervise.grace import HUNG_GRACE_S, SIGNALLED_GRACE_S, Grace
from whyhang.supervise.outputs import say
from whyhang.supervise.process_table import ProcessTable
from whyhang.supervise.signals import Signals
from whyhang.supervise.tree import ProcessTree

logger = logging.getLogger(__name__)

WORK_SHOWS_WITHIN_S = 2.0
"""Within this time, a process that is in the middle of something shows it."""
_POLL_S = 0.25
_WINDOW_S = 0.5
"""The shortest time over which work is measured. Processor time comes in ticks of 10 ms, so less shows little."""
_MAX_WINDOW_S = 2.0
"""The most that one measurement takes off a grace. Any more has passed under Ctrl-Z."""
_WORTH_A_LINE_S = 3.0
"""How long work that may be no checkpoint goes unmentioned. A Python with torch computes for 1 or 2 s just to exit."""


class ShutdownMonitor:
    def __init__(self, tree: ProcessTree, signals: Signals, *, probes: ProbeFolder, grace_s: float | None) -> None:
        self.tree = tree
        self.signals = signals
        self.meter = EffortMeter()
        self._progress = Progress(probes)
        self._given_grace_s = grace_s
        self._is_hung = False
        self._has_named_a_worker = False
        self._spinning: set[int] = set()
        self._measured_at = 0.0
        self._worked_s = 0.0

    def note_hang(self, evidence: Evidence | None) -> None:
        """Remember that the job is hung, and which of its processes were busy even so."""
        self._is_hung = True
        self._spinning = set()
        if evidence is None:
            return
        for process in evidence.processes:
            if process.pid and any(_spins(thread) for thread in process.threads):
                self._spinning.add(process.pid)

    @property
    def is_hurried(self) -> bool:
        """Whether the user has pressed Ctrl-C twice, and so will not wait for a checkpoint."""
        return self.signals.count(signal.SIGINT) > 1

    @property
    def stop_grace_s(self) -> float:
        """The grace when we stop the job."""
        grace_s = self._given_grace_s or HUNG_GRACE_S
        return min(grace_s, HUNG_GRACE_S) if self.is_hurried else grace_s

    @property
    def signal_grace_s(self) -> float:
        """The grace for what is left when a signal has ended the command."""
        default_s = HUNG_GRACE_S if self._is_hung else SIGNALLED_GRACE_S
        return self._given_grace_s or default_s

    def start_grace(self, grace_s: float) -> Grace:
        """Return a new grace. Only work from now on counts for it."""
        self._progress.advanced()
        self.meter.measure(self.tree.living())
        self._measured_at = time.monotonic()
        return Grace(grace_s, self._spinning)

    def read_table(self, asked_at: float) -> ProcessTable:
        return ProcessTable(self.tree, self._progress.statuses, asked_at)

    def has_trained(self) -> bool:
        """Whether the job has made progress since the last call, or since `start_grace`."""
        return self._progress.advanced(doubt=True)

    def poll(self, grace: Grace, table: ProcessTable, watched: Collection[int], *, trains: bool = False) -> list[int]:
        """Let a moment pass, and run the grace down unless one of `watched` works. Return those that do.

        With `trains`, the trainers count as saving.
        """
        working = []
        passed_s = time.monotonic() - self._measured_at
        if passed_s >= _WINDOW_S:
            self._measured_at += passed_s
            efforts = {pid: effort for pid, effort in self.meter.measure(table.living).items() if pid in watched}
            if trains:
                for pid in table.trainers:
                    efforts[pid] = Effort.SAVING
            working = grace.note(min(passed_s, _MAX_WINDOW_S), efforts)
            logger.debug("Grace: %.1f of %g s used; still working: %s", grace.idle_s, grace.seconds, working)
            if working:
                self._worked_s += passed_s
                is_saving = efforts[working[0]] == Effort.SAVING
                if is_saving or self._worked_s >= min(_WORTH_A_LINE_S, grace.seconds):
                    self._say_once_who_works(table, working[0])
        self.signals.wait(_POLL_S)
        return working

    def _say_once_who_works(self, table: ProcessTable, pid: int) -> None:
        if self._has_named_a_worker:
            return
        self._has_named_a_worker = True
        name = next(entry.name for entry in table.living if entry.pid == pid)
        way_out = "Another Ctrl-C ends" if self.signals.count(signal.SIGINT) else "Two Ctrl-Cs end"
        say(f"Waiting for process {pid} ({name}), which is still working. {way_out} everything.")


def _spins(thread: Thread) -> bool:
    """Whether a thread computes, or waits for a disk."""
    if thread.syscall is not None and thread.syscall.kind == "disk":
        return True
    return thread.activity is not None and thread.activity.cpu >= BUSY_SHARE
