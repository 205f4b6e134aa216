"""What is left when a signal has ended the command, as it ends a shell script while the trainer below it saves."""

import os
import signal
import time

from whyhang.collect import procfs
from whyhang.model.debugging import suppressed
from whyhang.supervise.outputs import say
from whyhang.supervise.process_table import ProcessTable, began_before, handles, ignores
from whyhang.supervise.shutdown_monitor import WORK_SHOWS_WITHIN_S, ShutdownMonitor
from whyhang.supervise.signals import ENDING, ReceivedSignal
from whyhang.supervise.stopping import end_everything
from whyhang.supervise.tree import send


def clear_leftovers(shutdown: ShutdownMonitor) -> list[int]:
    """Wait while any process works, and then end the rest. Return the pids that not even KILL could end."""
    if not shutdown.tree.living():
        return []
    return _Leftovers(shutdown).clear()


class _Leftovers:
    def __init__(self, shutdown: ShutdownMonitor) -> None:
        self._shutdown = shutdown
        self._began_at = time.monotonic()
        self._signals = shutdown.signals.received
        """The signals that we have received. The handler goes on adding to this list."""
        self._ending_signal = self._signals[-1]
        """The last signal before the command ended."""
        self._grace = shutdown.start_grace(shutdown.signal_grace_s)
        self._passed_on: set[tuple[int, int, ReceivedSignal]] = set()
        """Which process, by pid and start time, has had which signal from us."""

    def clear(self) -> list[int]:
        shutdown = self._shutdown
        self._wait(passes_signals_on=True)
        without_term = [entry for entry in self._list_attached() if not self._has_had_any(entry, signal.SIGTERM)]
        if without_term and not shutdown.is_hurried:
            say(f"Ending the idle processes that the command left: TERM, and KILL in {self._grace.seconds:g} s.")
            for entry in without_term:
                send(entry, signal.SIGTERM)
                send(entry, signal.SIGCONT)
            self._grace.renew()
            self._wait(passes_signals_on=False)
        if shutdown.is_hurried:
            say(f"Stopping the job: TERM, and KILL in {shutdown.stop_grace_s:g} s.")
            return end_everything(shutdown)
        left = self._list_attached()
        if left:
            say(f"Process {left[0].pid} ({left[0].name}) neither works nor ends. Killing what the command left.")
        return shutdown.tree.kill(self._list_attached)

    def _read_table(self) -> ProcessTable:
        return self._shutdown.read_table(self._ending_signal.time)

    def _list_attached(self) -> list[procfs.Stat]:
        return _attached(self._read_table())

    def _wait(self, passes_signals_on: bool) -> None:
        """Wait until the processes have ended, the grace is over, or the user will wait no longer."""
        shutdown = self._shutdown
        trained_at = None
        while not (shutdown.is_hurried or self._grace.is_over):
            table = self._read_table()
            attached = _attached(table)
            if not attached:
                return
            now = time.monotonic()
            has_just_trained = shutdown.has_trained()
            if has_just_trained:
                trained_at = now
            if passes_signals_on:
                keeps_training = has_just_trained and now - self._began_at > WORK_SHOWS_WITHIN_S
                self._pass_on(table, attached, keeps_training)
                is_idle = self._grace.idle_s >= WORK_SHOWS_WITHIN_S
                if is_idle and not any(self._may_react(entry, table) for entry in attached):
                    return
            trains = trained_at is not None and now - trained_at < WORK_SHOWS_WITHIN_S
            watched = table.with_descendants({entry.pid for entry in attached})
            shutdown.poll(self._grace, table, watched, trains=trains)

    def _may_react(self, entry: procfs.Stat, table: ProcessTable) -> bool:
        """Whether the process may yet do something about the signal. If none may, waiting is no use."""
        if entry.pid not in table.older:
            return True
        if not self._killed_the_command(self._ending_signal):
            return True  # The command dealt with the signal, and may have told this process.
        return self._has_had_any(entry, self._ending_signal.number)

    def _killed_the_command(self, received: ReceivedSignal) -> bool:
        return self._shutdown.tree.status == -received.number

    def _pass_on(self, table: ProcessTable, attached: list[procfs.Stat], keeps_training: bool) -> None:
        """Send each signal that the command cannot have passed on to the first process of each branch that catches it.

        One that does not catch it would lose what it is writing. It gets it only if it just goes on training.
        """
        training = table.trainers | table.ancestors(table.trainers)
        first = self._signals.index(self._ending_signal)
        for received in self._signals[first:]:
            is_lost = received is not self._ending_signal or self._killed_the_command(received)
            covered: set[int] = set()
            for entry in attached:
                if entry.parent in covered or self._has_had(entry, received):
                    covered.add(entry.pid)
                    continue
                catches_it = is_lost and entry.pid in table.older and handles(entry, received.number)
                must_be_ended = keeps_training and received.number in ENDING and entry.pid in training
                if catches_it or must_be_ended:
                    self._passed_on.add((entry.pid, entry.started, received))
                    covered.add(entry.pid)
                    send(entry, received.number)

    def _has_had_any(self, entry: procfs.Stat, number: int) -> bool:
        """Whether any of our signals with this number has reached the process."""
        return any(self._has_had(entry, received) for received in self._signals if received.number == number)

    def _has_had(self, entry: procfs.Stat, received: ReceivedSignal) -> bool:
        """Whether this signal has reached the process, from us or through its process group.

        Its handlers do not tell: many put the default back as they begin, and a second signal would then kill.
        """
        if (entry.pid, entry.started, received) in self._passed_on:
            return True
        with suppressed(OSError):
            was_reached = received.reached_our_group and os.getpgid(entry.pid) == os.getpgrp()
            return was_reached and began_before(entry, received.time) and not ignores(entry.pid, received.number)
        return False


def _attached(table: ProcessTable) -> list[procfs.Stat]:
    """Return the processes that have not left the job by `setsid` or `nohup`."""
    detached = table.with_descendants(table.detached())
    return [entry for entry in table.living if entry.pid not in detached]
