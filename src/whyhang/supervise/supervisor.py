"""`whyhang run`: the loop that watches a command, and the user's policy."""

import signal
import time
import traceback
from pathlib import Path
from typing import Literal, NamedTuple

from whyhang.collect.probe_files import ProbeFolder
from whyhang.model.evidence import Ending
from whyhang.supervise.injection import job_environment, probe_folder
from whyhang.supervise.outputs import ReportFiles, say
from whyhang.supervise.patience import Patience
from whyhang.supervise.runs import RunFolder, new_run_name
from whyhang.supervise.signals import ENDING, Signals
from whyhang.supervise.teller import Teller
from whyhang.supervise.tree import Tree
from whyhang.supervise.watch import Look, News, Watch

STOPPED_A_HANG = 124
STOP_GRACE_S = 5.0
CLEAR_GRACE_S = 30.0
_TICK_S = 0.5
_FROZEN_S = 3.0
"""A tick that comes this late means that we, and so the job, were suspended."""
_SURVIVED_S = 30.0
"""A job that still trains this long after a signal was not asked to end by it."""
_MAX_OWN_ERRORS = 3


class Settings(NamedTuple):
    on_hang: Literal["report", "stop", "restart"]
    patience_s: float | None
    max_quiet_s: float | None
    folder: Path
    run_id: str | None
    files: ReportFiles


def supervise(command: list[str], settings: Settings) -> int:
    """Returns the exit status."""
    signals = Signals()
    try:
        with probe_folder() as probes:
            folder = RunFolder(settings.folder, settings.run_id or new_run_name())
            return _Attempt(command, settings, signals, probes, folder).run()
    finally:
        signals.close()


class _Attempt:
    def __init__(
        self, command: list[str], settings: Settings, signals: Signals, probes: ProbeFolder, folder: RunFolder
    ) -> None:
        self._settings, self._signals = settings, signals
        self._tree = Tree(command, job_environment(probes), signals.helpers)
        signals.pass_on_to(self._tree.pass_on)
        patience = Patience(settings.patience_s, settings.max_quiet_s)
        self._watch = Watch(self._tree, probes, patience, command, lambda: len(signals.received) + signals.continued)
        self._teller = Teller(folder, settings.files, probes)
        self._heard = self._own_errors = 0
        self._held: Look | None = None
        """The stall that the job was in when it was asked to end."""
        self._stopping: Literal["hang", "interrupt"] | None = None

    def run(self) -> int:
        while self._tree.status is None and not self._stopping:
            self._wait()
            self._hear_signals()
            if self._tree.status is None and not self._stopping and self._own_errors < _MAX_OWN_ERRORS:
                try:
                    self._tick()
                except Exception:  # A fault of ours must not cost the job its supervisor.
                    self._own_up()
        closing = self._end_processes()
        status = 1 if self._tree.status is None else self._tree.status
        try:
            ending = Ending(status, self._ending_signal(status), self._stopping == "hang")
            self._teller.sign_off(self._watch.conclude(ending, self._held), closing)
        except Exception:
            self._own_up()
        return STOPPED_A_HANG if self._stopping == "hang" else status if status >= 0 else 128 - status

    def _own_up(self) -> None:
        self._own_errors += 1
        if self._own_errors == 1:
            error = traceback.format_exc(limit=-1).strip().splitlines()
            say(f"Internal error; the job is not affected. Please report it: {error[-1]} ({error[1].strip()})")
        elif self._own_errors == _MAX_OWN_ERRORS:
            say("The error keeps coming back, so the job is no longer watched.")

    def _wait(self) -> None:
        began = time.monotonic()
        self._signals.wait(_TICK_S)
        if self._signals.continued or time.monotonic() - began > _FROZEN_S:
            self._signals.continued = False
            self._watch.restart_clock()
        self._tree.reap()

    def _tick(self) -> None:
        news = self._watch.tick()
        if self._settings.on_hang != "report" and self._watch.latest is not self._held and self._watch.may_stop():
            self._stopping, self._held = "hang", self._watch.latest
            assert self._held
            self._teller.record(self._held)
        elif news:
            self._announce(news)
        received = self._signals.received
        if received and self._watch.advanced_at > received[-1].time + _SURVIVED_S:
            received.clear()
            self._heard, self._held = 0, None

    def _announce(self, news: News) -> None:
        self._teller.record(news.look)
        if news.retracts:
            self._teller.retract(news.retracts)
        else:
            self._teller.report(news.look, "The job is still running." if self._watch.hung else "Still watching.")

    def _hear_signals(self) -> None:
        fresh = self._signals.received[self._heard :]
        self._heard += len(fresh)
        numbers = {received.number for received in fresh}
        if numbers & ENDING and self._held is None and self._watch.latest:
            self._held = self._watch.latest
            if not self._watch.hung:
                self._teller.record(self._held)
                self._teller.report(self._held, "This is what was known when the signal came.")
        if signal.SIGINT in numbers and (self._watch.hung or self._signals.count(signal.SIGINT) > 1):
            self._stopping = "hang" if self._watch.hung else "interrupt"

    def _ending_signal(self, status: int) -> int | None:
        numbers = (received.number for received in self._signals.received)
        return next((n for n in numbers if n in ENDING or status in (-n, 128 + n)), None)

    def _end_processes(self) -> str:
        """Returns what to tell the user about it."""
        tree, signals = self._tree, self._signals
        closing, left = "", []
        if self._stopping:
            why = "The job is hung. Stopping it" if self._stopping == "hang" else "Stopping the job"
            say(f"{why}: TERM now, and KILL in {STOP_GRACE_S:.0f} s.")
            closing, left = "The job was stopped.", tree.stop(STOP_GRACE_S)
        elif signals.received and tree.living():
            last, interrupts = signals.received[-1], signals.count(signal.SIGINT)
            say(f"Ending the processes that the command left: KILL in {CLEAR_GRACE_S:.0f} s, or on Ctrl-C.")
            had = last.number if last.reached_our_group else None
            left = tree.clear(CLEAR_GRACE_S, had, hurry=lambda: signals.count(signal.SIGINT) > interrupts)
        elif tree.status and (living := tree.living()):
            closing = f"Process {living[0].pid} outlives the command: see `whyhang attach {living[0].pid}`."
        if left:
            closing += (
                f" Process {', '.join(map(str, left[:8]))} does not end even on KILL: a driver or mount holds it."
            )
        return closing.strip()
