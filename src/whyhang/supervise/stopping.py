"""Stopping a job without cutting a checkpoint short.

TERM goes first to the processes that train or may save. Their loader workers, their `tee` and the like get it once
those are done, since a checkpoint fails without them. Their launchers are suspended meanwhile, because a launcher that
gets TERM or loses a rank ends the others: torchrun and `mp.spawn` with KILL after 30 s (`_close` and `join`, torch
2.13). A script would go on to its next line.
"""

import logging
import signal
import time
from collections.abc import Collection

from whyhang.collect import procfs
from whyhang.supervise.effort import files_being_written
from whyhang.supervise.process_table import ProcessTable
from whyhang.supervise.shutdown_monitor import WORK_SHOWS_WITHIN_S, ShutdownMonitor
from whyhang.supervise.signals import ENDING
from whyhang.supervise.tree import send

logger = logging.getLogger(__name__)

_LONGEST_WAIT_S = 3600.0
"""What is still writing after this long is no checkpoint, and the job was to be stopped."""
_POLL_S = 0.05

ProcessKey = tuple[int, int]
"""A pid and its start time, which together name a process even if the pid is used again."""


def stays_hung_after_ctrl_c(shutdown: ShutdownMonitor) -> bool:
    """Wait for a hung job to react to Ctrl-C. Return False if its command ends by itself, or it trains again."""
    began_at = time.monotonic()
    grace = shutdown.start_grace(shutdown.stop_grace_s)
    while not shutdown.is_hurried:
        table = shutdown.read_table(began_at)
        waited_s = time.monotonic() - began_at
        if shutdown.tree.status is not None:
            return False
        if shutdown.has_trained() and waited_s > WORK_SHOWS_WITHIN_S:
            return False
        if grace.is_over or waited_s > _LONGEST_WAIT_S:
            break
        shutdown.poll(grace, table, {entry.pid for entry in table.living})
    return True


def stop(shutdown: ShutdownMonitor) -> list[int]:
    """Stop the job, and return the pids that not even KILL could end."""
    return _Stop(shutdown).carry_out()


def end_everything(shutdown: ShutdownMonitor, terminated: Collection[ProcessKey] = ()) -> list[int]:
    """End every process, even one that works or is detached, as a second Ctrl-C asks. `terminated` have had TERM."""
    logger.debug("Ending every process, after a second Ctrl-C")
    tree = shutdown.tree
    for entry in tree.living():
        if _key(entry) not in terminated:
            send(entry, signal.SIGTERM)
        send(entry, signal.SIGCONT)
    deadline = time.monotonic() + shutdown.stop_grace_s
    while tree.living() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return tree.kill(tree.living)


class _Stop:
    def __init__(self, shutdown: ShutdownMonitor) -> None:
        self._shutdown = shutdown
        self._began_at = time.monotonic()
        ending_times = (received.time for received in shutdown.signals.received if received.number in ENDING)
        self._asked_at = next(ending_times, self._began_at)
        self._grace = shutdown.start_grace(shutdown.stop_grace_s)
        self._terminated: set[ProcessKey] = set()
        """The processes that have had TERM from us."""
        self._spared: set[int] = set()
        """The daemons that were detached before the stop, and have been seen to work."""

    def carry_out(self) -> list[int]:
        self._let_writers_finish()
        self._began_at = time.monotonic()
        self._grace = self._shutdown.start_grace(self._shutdown.stop_grace_s)
        self._terminate_savers()
        self._terminate_the_rest()
        if self._shutdown.is_hurried:
            return end_everything(self._shutdown, self._terminated)
        return self._shutdown.tree.kill(lambda: self._targets(self._read_table()))

    @property
    def _may_wait(self) -> bool:
        return not self._shutdown.is_hurried and time.monotonic() - self._began_at < _LONGEST_WAIT_S

    def _read_table(self) -> ProcessTable:
        return self._shutdown.read_table(self._asked_at)

    def _targets(self, table: ProcessTable) -> list[procfs.Stat]:
        """Return the processes to stop: all but the daemons that work, and those detached since the stop began.

        What was detached earlier and lies idle may be what hangs, or hold a GPU or a port. It goes with the job.
        """
        newly_detached = table.detached() - table.older
        spared = table.with_descendants(newly_detached | self._spared)
        return [entry for entry in table.living if entry.pid not in spared]

    def _terminate(self, entry: procfs.Stat) -> None:
        """Send TERM to a process, once, and wake it if it is suspended."""
        if _key(entry) not in self._terminated:
            self._terminated.add(_key(entry))
            send(entry, signal.SIGTERM)
            send(entry, signal.SIGCONT)

    def _let_writers_finish(self) -> None:
        """Wait for a checkpoint or an upload that is under way already, which TERM would end."""
        shutdown = self._shutdown
        table = self._read_table()
        daemons = {pid for pid in table.detached() & table.older if table.is_orphan(pid)}
        files_by_pid = {entry.pid: _data_files(entry.pid) for entry in self._targets(table)}
        if not shutdown.signals.received:
            shutdown.meter.set_earlier_files(set().union(*files_by_pid.values()))
        has_worked = False
        while self._may_wait and not self._grace.is_over:
            table = self._read_table()
            watched = {pid for pid, names in files_by_pid.items() if names and names & _data_files(pid)}
            is_early = time.monotonic() - self._began_at < WORK_SHOWS_WITHIN_S
            if is_early:
                watched |= table.with_descendants(daemons)
            if not watched or not (is_early or has_worked):
                break
            working = set(shutdown.poll(self._grace, table, watched))
            self._spared |= daemons & (working | table.ancestors(working))
            for pid in table.with_descendants(self._spared):
                files_by_pid.pop(pid, None)
            if working & files_by_pid.keys():
                has_worked = True

    def _terminate_savers(self) -> None:
        """Send TERM to the trainers and the savers, and wait for the savers, with their launchers suspended."""
        table = self._read_table()
        targets = self._targets(table)
        savers = table.savers() & {entry.pid for entry in targets}
        logger.debug("May save on TERM: %s; trainers: %s; spared daemons: %s", savers, table.trainers, self._spared)
        if not (savers and self._may_wait):
            return
        first = savers | table.trainers
        launcher_pids = table.ancestors(first) - first
        launchers = [entry for entry in targets if entry.pid in launcher_pids]
        try:
            for entry in launchers:
                send(entry, signal.SIGSTOP)
            for entry in targets:
                if entry.pid in first:
                    self._terminate(entry)
            self._wait_for(savers)
        except BaseException:  # If nothing goes wrong, the launchers are woken with their TERM.
            for entry in launchers:
                send(entry, signal.SIGCONT)
            raise

    def _wait_for(self, savers: set[int]) -> None:
        """Wait for the savers, and for what they start, such as a copy to another disk."""
        while self._may_wait and not self._grace.is_over:
            table = self._read_table()
            targets = {entry.pid for entry in self._targets(table)}
            newly_started = targets - table.older
            awaited = (targets & savers) | newly_started
            if not awaited:
                return
            self._shutdown.poll(self._grace, table, table.with_descendants(awaited))

    def _terminate_the_rest(self) -> None:
        """Send TERM to all that have not had it, and give them a grace of their own.

        What starts from here on is some handler's doing, and gets no TERM.
        """
        overdue = set(self._terminated) if self._grace.is_over else set()
        rest = [entry for entry in self._targets(self._read_table()) if _key(entry) not in self._terminated]
        if self._shutdown.is_hurried or not rest:
            return
        for entry in rest:
            self._terminate(entry)
        self._grace.renew()
        while self._may_wait and not self._grace.is_over:
            table = self._read_table()
            targets = self._targets(table)
            if not targets:
                return
            for entry in targets:
                if _key(entry) in overdue and self._grace.idle_s >= WORK_SHOWS_WITHIN_S:
                    send(entry, signal.SIGKILL)  # Not even the end of the others has freed it to save.
            watched = table.with_descendants({entry.pid for entry in targets})
            self._shutdown.poll(self._grace, table, watched)


def _key(entry: procfs.Stat) -> ProcessKey:
    return entry.pid, entry.started


def _data_files(pid: int) -> set[str]:
    """Return the files, other than logs, that a process has begun to write and still has open."""
    return {name for name, file in files_being_written(pid).items() if file.position and not file.is_log}
