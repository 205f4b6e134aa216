"""Watching a job that is on its way out: who is left, who still works, and whether the user will wait."""

import signal
import time
from collections.abc import Collection

from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress
from whyhang.model import Evidence, Thread
from whyhang.supervise.effort import Effort, EffortMeter
from whyhang.supervise.grace import HUNG_GRACE_S, SIGNALLED_GRACE_S, Grace
from whyhang.supervise.outputs import say
from whyhang.supervise.process_table import ProcessTable
from whyhang.supervise.signals import Signals
from whyhang.supervise.tree import ProcessTree

FIRST_SIGN_S = 2.0
"""Within this time, a process that is in the middle of something shows it."""
_POLL_S = 0.25
_WINDOW_S = 0.5
"""Processor time comes in ticks of 10 ms, so a shorter window shows little."""
_MAX_WINDOW_S = 2.0
"""Any more than this has passed under Ctrl-Z, and is not held against the job."""
_WORTH_A_LINE_S = 3.0
"""Of work that may be no checkpoint. A Python with torch computes for a second or two just to exit."""
_SPINNING_SHARE = 0.15


class ShutdownMonitor:
    def __init__(self, tree: ProcessTree, signals: Signals, probes: ProbeFolder, grace_s: float | None) -> None:
        self.tree, self.signals, self.meter = tree, signals, EffortMeter()
        self._progress, self._grace_s = Progress(probes), grace_s
        self._is_hung = self._has_spoken = False
        self._spinning: set[int] = set()
        self._measured_at = self._worked_s = 0.0

    def note_hang(self, evidence: Evidence | None) -> None:
        processes = evidence.processes if evidence else ()
        self._is_hung = True
        self._spinning = {process.pid for process in processes if process.pid and any(map(_spins, process.threads))}

    @property
    def is_hurried(self) -> bool:
        return self.signals.count(signal.SIGINT) > 1

    @property
    def stop_grace_s(self) -> float:
        grace_s = self._grace_s or HUNG_GRACE_S
        return min(grace_s, HUNG_GRACE_S) if self.is_hurried else grace_s

    @property
    def signal_grace_s(self) -> float:
        return self._grace_s or (HUNG_GRACE_S if self._is_hung else SIGNALLED_GRACE_S)

    def begin(self, grace_s: float) -> Grace:
        """Work counts from now."""
        self._progress.advanced()
        self.meter.measure(self.tree.living())
        self._measured_at = time.monotonic()
        return Grace(grace_s, self._spinning)

    def family(self, asked_at: float) -> ProcessTable:
        return ProcessTable(self.tree, self._progress.statuses, asked_at)

    def has_trained(self) -> bool:
        """Since the last call, or since `begin`."""
        return self._progress.advanced(doubt=True)

    def attend(self, grace: Grace, family: ProcessTable, watched: Collection[int], trains: bool = False) -> list[int]:
        """Lets a moment pass, and runs the grace down unless one of `watched` works. Returns those that do."""
        passed_s, working = time.monotonic() - self._measured_at, []
        if passed_s >= _WINDOW_S:
            self._measured_at += passed_s
            efforts = {pid: effort for pid, effort in self.meter.measure(family.living).items() if pid in watched}
            efforts.update(dict.fromkeys(family.trainers if trains else (), Effort.SAVING))
            working = grace.note(min(passed_s, _MAX_WINDOW_S), efforts)
            if working:
                self._worked_s += passed_s
                is_saving = efforts[working[0]] == Effort.SAVING
                if is_saving or self._worked_s >= min(_WORTH_A_LINE_S, grace.seconds):
                    self._say_once_who_works(family, working[0])
        self.signals.wait(_POLL_S)
        return working

    def _say_once_who_works(self, family: ProcessTable, pid: int) -> None:
        if self._has_spoken:
            return
        self._has_spoken = True
        name = next(entry.name for entry in family.living if entry.pid == pid)
        way_out = "Another Ctrl-C ends" if self.signals.count(signal.SIGINT) else "Two Ctrl-Cs end"
        say(f"Waiting for process {pid} ({name}), which is still working. {way_out} everything.")


def _spins(thread: Thread) -> bool:
    is_on_a_disk = thread.syscall is not None and thread.syscall.kind == "disk"
    return is_on_a_disk or (thread.activity is not None and thread.activity.cpu >= _SPINNING_SHARE)
