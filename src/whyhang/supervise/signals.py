"""Passing signals on to the job, once.

A terminal, `kill -- -PGID` and Slurm signal the job as well as us, and a second copy could cut its checkpoint short.
To tell, we keep a witness: a `cat` in our process group that blocks these signals. One that is pending there too was
not meant for us alone.
"""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from whyhang.collect import procfs

ENDING = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
_PASSED_ON = ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG}
_SPREAD_S = 0.1
"""The time that a scheduler may take to get from one process to the next."""


class Received(NamedTuple):
    number: int
    reached_our_group: bool
    time: float


class Signals:
    def __init__(self) -> None:
        self.received: list[Received] = []
        self.helpers: set[int] = set()
        self.continued = False
        self._pass_on: Callable[[int, bool], None] | None = None
        self._lifeline: int | None = None
        self._wakeups, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        self._witness = self._new_witness()
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup: the job must inherit that.
                signal.signal(number, self._receive)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.signal(signal.SIGCONT, lambda number, frame: setattr(self, "continued", True))

    def pass_on_to(self, pass_on: Callable[[int, bool], None]) -> None:
        self._pass_on, early = pass_on, list(self.received)
        for received in early:
            pass_on(received.number, False)

    def wait(self, seconds: float) -> None:
        """Returns early on any signal, and when a child ends."""
        if select.select([self._wakeups], [], [], seconds)[0]:
            os.read(self._wakeups, 4096)

    def count(self, *numbers: int) -> int:
        return sum(received.number in numbers for received in self.received)

    def close(self) -> None:
        self._pass_on = None
        self._dismiss_witness()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        deadline = time.monotonic() + _SPREAD_S
        while not (shared := self._witnessed(number)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if shared:
            self._dismiss_witness()
            self._witness = self._new_witness()
        self.received.append(Received(number, shared, time.monotonic()))
        if self._pass_on:
            self._pass_on(number, shared)

    def _witnessed(self, number: int) -> bool:
        if self._witness is None:
            return number == signal.SIGINT and os.isatty(0)
        return procfs.in_mask(self._witness, "ShdPnd", number)

    def _new_witness(self) -> int | None:
        """It reads a pipe that only we hold, so it ends when we do, however that happens."""
        source, self._lifeline = os.pipe()
        silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        try:
            actions = [(os.POSIX_SPAWN_DUP2, source, 0), *silence]
            pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=actions, setsigmask=_PASSED_ON)
        except OSError:
            return None
        finally:
            os.close(source)
        self.helpers.add(pid)
        return pid

    def _dismiss_witness(self) -> None:
        witness, lifeline = self._witness, self._lifeline
        self._witness = self._lifeline = None
        if lifeline is not None:
            os.close(lifeline)
        if witness is not None:
            with contextlib.suppress(OSError):
                if os.waitpid(witness, os.WNOHANG)[0] == 0:
                    os.kill(witness, signal.SIGKILL)
                    os.waitpid(witness, 0)
            self.helpers.discard(witness)
