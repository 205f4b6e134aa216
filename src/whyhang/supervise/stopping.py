"""Stopping a job without cutting a checkpoint short.

TERM goes first to the processes that train or may save. Their loader workers, their `tee` and the like get it once
those are done, since a checkpoint fails without them. Their launchers are suspended meanwhile, because a launcher that
gets TERM or loses a rank ends the others: torchrun and `mp.spawn` with KILL after 30 s (`_close` and `join`, torch
2.13). A script would go on to its next line.
"""

import signal
import time
from collections.abc import Collection

from whyhang.collect import procfs
from whyhang.supervise.effort import files_being_written
from whyhang.supervise.process_table import ProcessTable
from whyhang.supervise.shutdown_monitor import FIRST_SIGN_S, ShutdownMonitor
from whyhang.supervise.signals import ENDING
from whyhang.supervise.tree import send

_LONGEST_WAIT_S = 3600.0
"""What is still writing after this long is no checkpoint, and the job was to be stopped."""


def no_work_follows(shutdown: ShutdownMonitor) -> bool:
    """After Ctrl-C on a hung job. False if the command ends by itself, or trains again."""
    began, grace = time.monotonic(), shutdown.begin(shutdown.stop_grace_s)
    while not shutdown.is_hurried:
        family, waited_s = shutdown.family(began), time.monotonic() - began
        if shutdown.tree.status is not None or (shutdown.has_trained() and waited_s > FIRST_SIGN_S):
            return False
        if grace.is_over or waited_s > _LONGEST_WAIT_S:
            break
        shutdown.attend(grace, family, {entry.pid for entry in family.living})
    return True


def stop(shutdown: ShutdownMonitor) -> list[int]:
    """Returns the pids that not even KILL could end."""
    return _Stop(shutdown).carry_out()


def end_everything(shutdown: ShutdownMonitor, asked: Collection[tuple[int, int]] = ()) -> list[int]:
    """At a second Ctrl-C, whatever works or is detached. `asked` have had TERM, by pid and start time."""
    for entry in shutdown.tree.living():
        if (entry.pid, entry.started) not in asked:
            send(entry, signal.SIGTERM)
        send(entry, signal.SIGCONT)
    deadline = time.monotonic() + shutdown.stop_grace_s
    while shutdown.tree.living() and time.monotonic() < deadline:
        time.sleep(0.05)
    return shutdown.tree.kill(shutdown.tree.living)


class _Stop:
    def __init__(self, shutdown: ShutdownMonitor) -> None:
        self._shutdown, self._began = shutdown, time.monotonic()
        endings = (received.time for received in shutdown.signals.received if received.number in ENDING)
        self._asked_at = next(endings, self._began)
        self._grace = shutdown.begin(shutdown.stop_grace_s)
        self._asked: set[tuple[int, int]] = set()
        self._spared: set[int] = set()
        """Detached earlier, and seen at work."""

    def carry_out(self) -> list[int]:
        self._let_writers_finish()
        self._began, self._grace = time.monotonic(), self._shutdown.begin(self._shutdown.stop_grace_s)
        self._ask_savers()
        self._ask_the_rest()
        if self._shutdown.is_hurried:
            return end_everything(self._shutdown, self._asked)
        return self._shutdown.tree.kill(lambda: self._ours(self._family()))

    @property
    def _may_wait(self) -> bool:
        return not self._shutdown.is_hurried and time.monotonic() - self._began < _LONGEST_WAIT_S

    def _family(self) -> ProcessTable:
        return self._shutdown.family(self._asked_at)

    def _ours(self, family: ProcessTable) -> list[procfs.Stat]:
        """What was detached earlier and lies idle may be what hangs, or hold a GPU or a port. It goes with the job."""
        spared = family.with_descendants(family.detached() - family.older | self._spared)
        return [entry for entry in family.living if entry.pid not in spared]

    def _ask(self, entry: procfs.Stat) -> None:
        if (entry.pid, entry.started) not in self._asked:
            self._asked.add((entry.pid, entry.started))
            send(entry, signal.SIGTERM)
            send(entry, signal.SIGCONT)

    def _let_writers_finish(self) -> None:
        """TERM would end a checkpoint or an upload that is under way already."""
        shutdown, family = self._shutdown, self._family()
        daemons = set(filter(family.is_orphan, family.detached() & family.older))
        files = {entry.pid: _data_files(entry.pid) for entry in self._ours(family)}
        if not shutdown.signals.received:
            shutdown.meter.doubt(set().union(*files.values()))
        has_worked = False
        while self._may_wait and not self._grace.is_over:
            family = self._family()
            writers = {pid for pid, names in files.items() if names and names & _data_files(pid)}
            is_early = time.monotonic() - self._began < FIRST_SIGN_S
            watched = writers | family.with_descendants(daemons) if is_early else writers
            if not (watched and (is_early or has_worked)):
                break
            working = set(shutdown.attend(self._grace, family, watched))
            self._spared |= daemons & (working | family.above(working))
            files = {pid: names for pid, names in files.items() if pid not in family.with_descendants(self._spared)}
            has_worked |= bool(working & files.keys())

    def _ask_savers(self) -> None:
        family = self._family()
        ours = self._ours(family)
        savers = family.savers() & {entry.pid for entry in ours}
        if not (savers and self._may_wait):
            return
        first = savers | family.trainers
        launchers = [entry for entry in ours if entry.pid in family.above(first) - first]
        try:
            for entry in launchers:
                send(entry, signal.SIGSTOP)
            for entry in ours:
                if entry.pid in first:
                    self._ask(entry)
            self._wait_for(savers)
        except BaseException:  # Otherwise they are woken with their TERM.
            for entry in launchers:
                send(entry, signal.SIGCONT)
            raise

    def _wait_for(self, savers: set[int]) -> None:
        """And for what they start, such as a copy to another disk."""
        while self._may_wait and not self._grace.is_over:
            family = self._family()
            ours = {entry.pid for entry in self._ours(family)}
            awaited = ours & savers | ours - family.older
            if not awaited:
                return
            self._shutdown.attend(self._grace, family, family.with_descendants(awaited))

    def _ask_the_rest(self) -> None:
        """They get a grace of their own. What starts from here on is some handler's doing, and gets no TERM."""
        overdue = set(self._asked) if self._grace.is_over else set()
        rest = [entry for entry in self._ours(self._family()) if (entry.pid, entry.started) not in self._asked]
        if self._shutdown.is_hurried or not rest:
            return
        for entry in rest:
            self._ask(entry)
        self._grace.idle_s = 0.0
        while self._may_wait and not self._grace.is_over and (ours := self._ours(family := self._family())):
            for entry in ours:
                if (entry.pid, entry.started) in overdue and self._grace.idle_s >= FIRST_SIGN_S:
                    send(entry, signal.SIGKILL)  # Not even the end of the others has freed it to save.
            self._shutdown.attend(self._grace, family, family.with_descendants({entry.pid for entry in ours}))


def _data_files(pid: int) -> set[str]:
    return {name for name, file in files_being_written(pid).items() if file.position and not file.is_log}
