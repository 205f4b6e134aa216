"""What is left when a signal has ended the command, as it ends a shell script while the trainer below it saves."""

import contextlib
import os
import signal
import time

from whyhang.collect import procfs
from whyhang.supervise.outputs import say
from whyhang.supervise.process_table import ProcessTable, began_before, handles, ignores
from whyhang.supervise.shutdown_monitor import FIRST_SIGN_S, ShutdownMonitor
from whyhang.supervise.signals import ENDING, Received
from whyhang.supervise.stopping import end_everything
from whyhang.supervise.tree import send


def clear_leftovers(shutdown: ShutdownMonitor) -> list[int]:
    """Waits while any works, and then ends the rest. Returns the pids that not even KILL could end."""
    return _Leftovers(shutdown).clear() if shutdown.tree.living() else []


class _Leftovers:
    def __init__(self, shutdown: ShutdownMonitor) -> None:
        self._shutdown, self._began = shutdown, time.monotonic()
        self._signals = shutdown.signals.received
        self._first = self._signals[-1]
        self._grace = shutdown.begin(shutdown.signal_grace_s)
        self._told: set[tuple[int, int, Received]] = set()
        """By pid and start time, who has had which signal from us."""

    def clear(self) -> list[int]:
        self._wait(passes_on=True)
        unasked = [entry for entry in self._ours(self._family()) if not self._has_had(entry, signal.SIGTERM)]
        if unasked and not self._shutdown.is_hurried:
            say(f"Ending the idle processes that the command left: TERM, and KILL in {self._grace.seconds:g} s.")
            for entry in unasked:
                send(entry, signal.SIGTERM)
                send(entry, signal.SIGCONT)
            self._grace.idle_s = 0.0
            self._wait(passes_on=False)
        if self._shutdown.is_hurried:
            say(f"Stopping the job: TERM, and KILL in {self._shutdown.stop_grace_s:g} s.")
            return end_everything(self._shutdown)
        if to_stop := self._ours(self._family()):
            say(f"Process {to_stop[0].pid} ({to_stop[0].name}) neither works nor ends. Killing what the command left.")
        return self._shutdown.tree.kill(lambda: self._ours(self._family()))

    def _family(self) -> ProcessTable:
        return self._shutdown.family(self._first.time)

    def _ours(self, family: ProcessTable) -> list[procfs.Stat]:
        detached = family.with_descendants(family.detached())
        return [entry for entry in family.living if entry.pid not in detached]

    def _wait(self, passes_on: bool) -> None:
        shutdown, trained_at = self._shutdown, None
        while not (shutdown.is_hurried or self._grace.is_over) and (ours := self._ours(family := self._family())):
            now = time.monotonic()
            trained_at = now if shutdown.has_trained() else trained_at
            if passes_on:
                self._pass_on(family, ours, trains_on=trained_at == now and now - self._began > FIRST_SIGN_S)
                if self._grace.idle_s >= FIRST_SIGN_S and not any(self._may_answer(entry, family) for entry in ours):
                    return
            trains = trained_at is not None and now - trained_at < FIRST_SIGN_S
            shutdown.attend(self._grace, family, family.with_descendants({entry.pid for entry in ours}), trains)

    def _may_answer(self, entry: procfs.Stat, family: ProcessTable) -> bool:
        """It has the signal, or the command dealt with it and may have told it. If none does, waiting is no use."""
        is_new = entry.pid not in family.older
        return is_new or not self._killed_the_command(self._first) or self._has_had(entry, self._first.number)

    def _killed_the_command(self, received: Received) -> bool:
        return self._shutdown.tree.status == -received.number

    def _pass_on(self, family: ProcessTable, ours: list[procfs.Stat], trains_on: bool) -> None:
        """To the first process of each branch that catches the signal, if the command cannot have passed it on.

        One that does not catch it would lose what it is writing. It gets it only if it just goes on training.
        """
        training = family.trainers | family.above(family.trainers)
        for received in self._signals[self._signals.index(self._first) :]:
            is_lost = received is not self._first or self._killed_the_command(received)
            covered: set[int] = set()
            for entry in ours:
                if entry.parent in covered or self._has_got(entry, received):
                    covered.add(entry.pid)
                    continue
                listens = is_lost and entry.pid in family.older and handles(entry, received.number)
                if listens or (trains_on and received.number in ENDING and entry.pid in training):
                    self._told.add((entry.pid, entry.started, received))
                    covered.add(entry.pid)
                    send(entry, received.number)

    def _has_had(self, entry: procfs.Stat, number: int) -> bool:
        return any(self._has_got(entry, received) for received in self._signals if received.number == number)

    def _has_got(self, entry: procfs.Stat, received: Received) -> bool:
        """Its handlers do not tell: many put the default back as they begin, and a second signal would then kill."""
        if (entry.pid, entry.started, received) in self._told:
            return True
        with contextlib.suppress(OSError):
            was_reached = received.reached_our_group and os.getpgid(entry.pid) == os.getpgrp()
            return was_reached and began_before(entry, received.time) and not ignores(entry.pid, received.number)
        return False
