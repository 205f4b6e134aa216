"""Passing signals on to the job, once.

A terminal, `kill -- -PGID` and Slurm signal the job as well as us, and a second copy could cut its checkpoint short.
To tell, we keep a witness: a `cat` in our process group that blocks these signals. One that is pending there too was
not meant for us alone.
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

ENDING = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
_PASSED_ON = ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG}
CAUGHT = _PASSED_ON | {signal.SIGCHLD, signal.SIGCONT}
_SPREAD_S = 0.1
"""The time that a scheduler may take to get from one process to the next."""


class Received(NamedTuple):
    number: int
    reached_our_group: bool
    time: float


class _Witness(NamedTuple):
    pid: int
    lifeline: int


class Inheritance(NamedTuple):
    """What the job would have started with, had we not come between.

    PIPE and XFSZ are missing: Python ignores both before any code of ours can see how they were.
    """

    ignored: frozenset[int]
    blocked: frozenset[int]

    @classmethod
    def of_this_process(cls) -> "Inheritance":
        ignored = (number for number in CAUGHT if signal.getsignal(number) == signal.SIG_IGN)
        return cls(frozenset(ignored), frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ())))

    def restore(self) -> None:
        """For a child, between fork and exec."""
        for number in CAUGHT:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


class Signals:
    def __init__(self) -> None:
        self.inheritance = Inheritance.of_this_process()
        self.received: list[Received] = []
        self.helpers: set[int] = set()
        self.continued = False
        self._pass_on: Callable[[int, bool], None] | None = None
        self._arrivals: list[tuple[int, float]] = []
        self._last: dict[int, Received] = {}
        self._busy = False
        self._testimony: set[int] = set()
        self._wakeups, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        self._witness = self._new_witness()
        for number in _PASSED_ON:
            signal.signal(number, self._receive)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.signal(signal.SIGCONT, lambda number, frame: setattr(self, "continued", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)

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
        self._pass_on, witness, self._witness = None, self._witness, None
        if witness:
            self._dismiss(witness)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """Handlers interrupt each other, so the one that came first deals with all."""
        self._arrivals.append((number, time.monotonic()))
        while self._arrivals and not self._busy:
            self._busy = True
            try:
                if self._arrivals:
                    self._deal_with(*self._arrivals.pop(0))
            finally:
                self._busy = False

    def _deal_with(self, number: int, arrived: float) -> None:
        deadline = time.monotonic() + _SPREAD_S
        while not (shared := self._witnessed(number)) and time.monotonic() < deadline:
            time.sleep(0.01)
        last = self._last.get(number)
        if not shared and last and last.reached_our_group and arrived < last.time + _SPREAD_S:
            return  # `timeout` signals its child and then its whole group: one signal, of which we get two copies.
        self._last[number] = Received(number, shared, time.monotonic())
        if number not in self.inheritance.ignored:  # As under nohup. It means nothing to us, but the job may catch it.
            self.received.append(self._last[number])
        if self._pass_on:
            self._pass_on(number, shared)

    def _witnessed(self, number: int) -> bool:
        if self._witness is None:
            return number == signal.SIGINT and os.isatty(0)
        if number in procfs.signals_in(self._witness.pid, "ShdPnd"):
            # What is pending stays pending, so it needs a successor. It may have seen other signals too.
            old, self._witness = self._witness, self._new_witness()
            self._testimony.update(n for n in _PASSED_ON if n in procfs.signals_in(old.pid, "ShdPnd"))
            self._dismiss(old)
        elif number not in self._testimony:
            return False
        self._testimony.discard(number)
        return True

    def _new_witness(self) -> _Witness | None:
        """It reads a pipe that only we hold, so it ends when we do, however that happens."""
        source, lifeline = os.pipe()
        silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        try:
            actions = [(os.POSIX_SPAWN_DUP2, source, 0), *silence]
            cat = shutil.which("cat", path=os.defpath) or "cat"
            pid = os.posix_spawnp(cat, ["cat"], {}, file_actions=actions, setsigmask=_PASSED_ON)
        except OSError:
            os.close(lifeline)
            return None
        finally:
            os.close(source)
        self.helpers.add(pid)
        return _Witness(pid, lifeline)

    def _dismiss(self, witness: _Witness) -> None:
        os.close(witness.lifeline)
        with contextlib.suppress(OSError):
            if os.waitpid(witness.pid, os.WNOHANG)[0] == 0:
                os.kill(witness.pid, signal.SIGKILL)
                os.waitpid(witness.pid, 0)
        self.helpers.discard(witness.pid)
