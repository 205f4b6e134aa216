"""Passing signals on to the job, once.

A terminal, `kill -- -PGID` and Slurm signal the job as well as us, and a second copy could cut its checkpoint short.
To tell, we keep a group listener: a `cat` in our process group that blocks these signals. One that is pending there
too was not meant for us alone.

Most of this file runs in a signal handler, or between fork and exec, so none of it logs.
"""

import contextlib
import os
import select
import shutil
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from whyhang.collect import procfs
from whyhang.model.debugging import logging_muted

ENDING = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
"""The signals that ask a job to end."""
_PASSED_ON = ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG}
CAUGHT = _PASSED_ON | {signal.SIGCHLD, signal.SIGCONT}
_SPREAD_S = 0.1
"""The time that a scheduler may take to get from one process to the next."""
_POLL_S = 0.01
_WAKEUP_BYTES = 4096
"""How much of the wakeup pipe is emptied at a time. Each signal adds one byte."""


class ReceivedSignal(NamedTuple):
    number: int
    reached_our_group: bool
    """The signal was sent to the other processes of our process group too."""
    time: float


class _GroupListener(NamedTuple):
    pid: int
    stdin_fd: int
    """Our end of the pipe that it reads."""


class InheritedSignals(NamedTuple):
    """The signal state that the job would have started with, had we not come between.

    PIPE and XFSZ are missing: Python ignores both before any code of ours can see how they were.
    """

    ignored: frozenset[int]
    blocked: frozenset[int]

    @classmethod
    def of_this_process(cls) -> "InheritedSignals":
        ignored = frozenset(number for number in CAUGHT if signal.getsignal(number) == signal.SIG_IGN)
        blocked = frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        return cls(ignored, blocked)

    def restore(self) -> None:
        """Put this state back in a child, between fork and exec."""
        for number in CAUGHT:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


class Signals:
    """The supervisor's signal handlers, and what they have received. Creating it installs them."""

    def __init__(self) -> None:
        self.inherited = InheritedSignals.of_this_process()
        self.received: list[ReceivedSignal] = []
        self.helpers: set[int] = set()
        """The pids of our group listeners, which are no part of the job."""
        self.continued = False
        """SIGCONT has come, so we and the job may have been suspended."""
        self._pass_on: Callable[[int, bool], None] | None = None
        self._arrivals: list[tuple[int, float]] = []
        """The number and time of each signal that is still to be handled."""
        self._last_by_number: dict[int, ReceivedSignal] = {}
        self._is_handling = False
        self._seen_by_old_listeners: set[int] = set()
        self._wakeup_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        self._listener = self._start_listener()
        for number in _PASSED_ON:
            signal.signal(number, self._receive)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)  # It only has to end `wait`.
        signal.signal(signal.SIGCONT, self._note_continued)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)

    def pass_on_to(self, pass_on: Callable[[int, bool], None]) -> None:
        """Give `pass_on` the signals that came before the job started, and each from now on.

        It is told the number, and whether the signal reached our process group.
        """
        early = list(self.received)
        self._pass_on = pass_on
        for received in early:
            pass_on(received.number, False)

    def wait(self, seconds: float) -> None:
        """Sleep, but return early on any signal, and when a child ends."""
        readable, _, _ = select.select([self._wakeup_fd], [], [], seconds)
        if readable:
            os.read(self._wakeup_fd, _WAKEUP_BYTES)

    def count(self, *numbers: int) -> int:
        return sum(received.number in numbers for received in self.received)

    def close(self) -> None:
        listener = self._listener
        self._pass_on = None
        self._listener = None
        if listener:
            self._end_listener(listener)

    def _note_continued(self, number: int, frame: FrameType | None) -> None:
        self.continued = True

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """Queue a signal. Handlers interrupt each other, so the one that came first handles the whole queue."""
        self._arrivals.append((number, time.monotonic()))
        while self._arrivals and not self._is_handling:
            self._is_handling = True
            try:
                if self._arrivals:
                    next_number, arrived_at = self._arrivals.pop(0)
                    with logging_muted():
                        self._handle(next_number, arrived_at)
            finally:
                self._is_handling = False

    def _handle(self, number: int, arrived_at: float) -> None:
        deadline = time.monotonic() + _SPREAD_S
        reached_group = self._has_reached_the_group(number)
        while not reached_group and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            reached_group = self._has_reached_the_group(number)

        last = self._last_by_number.get(number)
        follows_a_group_signal = last is not None and last.reached_our_group and arrived_at < last.time + _SPREAD_S
        if follows_a_group_signal and not reached_group:
            return  # `timeout` signals its child and then its whole group: one signal, of which we get two copies.
        received = ReceivedSignal(number, reached_group, time.monotonic())
        self._last_by_number[number] = received
        # An ignored signal, as under nohup, means nothing to us. But the job may catch it.
        if number not in self.inherited.ignored:
            self.received.append(received)
        if self._pass_on:
            self._pass_on(number, reached_group)

    def _has_reached_the_group(self, number: int) -> bool:
        """Whether a group listener has had this signal too. Each signal that it had counts once."""
        if self._listener is None:
            return number == signal.SIGINT and os.isatty(0)
        if number in procfs.signals_in(self._listener.pid, "ShdPnd"):
            self._replace_listener(self._listener)
        elif number not in self._seen_by_old_listeners:
            return False
        self._seen_by_old_listeners.discard(number)
        return True

    def _replace_listener(self, old: _GroupListener) -> None:
        """Start a new listener, since what is pending stays pending. The old one may have had other signals too."""
        self._listener = self._start_listener()
        for number in _PASSED_ON:
            if number in procfs.signals_in(old.pid, "ShdPnd"):
                self._seen_by_old_listeners.add(number)
        self._end_listener(old)

    def _start_listener(self) -> _GroupListener | None:
        """Start a `cat` on a pipe that only we hold, so that it ends when we do, however that happens."""
        read_fd, write_fd = os.pipe()
        actions = [
            (os.POSIX_SPAWN_DUP2, read_fd, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        try:
            cat = shutil.which("cat", path=os.defpath) or "cat"
            pid = os.posix_spawnp(cat, ["cat"], {}, file_actions=actions, setsigmask=_PASSED_ON)
        except OSError:
            os.close(write_fd)
            return None
        finally:
            os.close(read_fd)
        self.helpers.add(pid)
        return _GroupListener(pid, write_fd)

    def _end_listener(self, listener: _GroupListener) -> None:
        os.close(listener.stdin_fd)
        with contextlib.suppress(OSError):
            reaped_pid, _ = os.waitpid(listener.pid, os.WNOHANG)
            if reaped_pid == 0:
                os.kill(listener.pid, signal.SIGKILL)
                os.waitpid(listener.pid, 0)
        self.helpers.discard(listener.pid)
