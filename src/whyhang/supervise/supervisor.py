"""`whyhang run`: the loop that watches a command, and carries out the user's policy."""

import os
import signal
import time
from pathlib import Path
from typing import Literal, NamedTuple

from whyhang.cluster.exchange import Exchange
from whyhang.cluster.identity import identify
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress_file import ProgressFile
from whyhang.model import Diagnosis, Ending
from whyhang.report.metrics import Gauges
from whyhang.report.text import describe_own_error
from whyhang.supervise.alarm import Alarm
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.hang_history import HangHistory, hang_record_of
from whyhang.supervise.injection import job_environment, probe_folder
from whyhang.supervise.leftovers import clear_leftovers
from whyhang.supervise.messages import Messages
from whyhang.supervise.metrics_file import MetricsFile
from whyhang.supervise.notifying import VARIABLES, Notifier
from whyhang.supervise.outputs import ReportFiles, say, shown
from whyhang.supervise.patience import Patience
from whyhang.supervise.policy import OnHang, OtherNodes, on_due_stop, stop_due_since
from whyhang.supervise.probe_check import ProbeCheck
from whyhang.supervise.restarts import Restarts
from whyhang.supervise.runs import RunFolder, new_run_name
from whyhang.supervise.shutdown_monitor import ShutdownMonitor
from whyhang.supervise.signals import ENDING, Signals
from whyhang.supervise.stopping import no_work_follows, stop
from whyhang.supervise.tree import ProcessTree
from whyhang.supervise.watch import News, Watch

STOPPED_A_HANG = 124
_TICK_S = 0.5
_FROZEN_S = 3.0
"""A tick that comes this late means that we, and so the job, were suspended."""
_SURVIVED_S = 30.0
"""A job that still trains this long after a signal was not asked to end by it."""
_MAX_OWN_ERRORS = 3


class Settings(NamedTuple):
    on_hang: OnHang
    patience_s: float | None
    max_quiet_s: float | None
    progress_file: Path | None
    folder: Path
    run_id: str | None
    files: ReportFiles
    max_restarts: int
    notifier: Notifier
    metrics: Path | None
    grace_s: float | None


def supervise(command: list[str], settings: Settings) -> int:
    """Returns the exit status."""
    signals, restarts = Signals(), Restarts(settings.max_restarts)
    try:
        while True:
            with probe_folder() as probes:
                if (status := _Attempt(command, settings, signals, probes, restarts).run()) is not None:
                    return status
            if signals.count(*ENDING):
                return STOPPED_A_HANG
            signals.received.clear()
    finally:
        settings.notifier.close()
        signals.close()


class _Attempt:
    def __init__(
        self, command: list[str], settings: Settings, signals: Signals, probes: ProbeFolder, restarts: Restarts
    ) -> None:
        self._settings, self._signals, self._restarts = settings, signals, restarts
        environment = {name: value for name, value in job_environment(probes, command).items() if name not in VARIABLES}
        self._tree = ProcessTree(command, environment, signals.helpers, signals.inheritance)
        self._shutdown = ShutdownMonitor(self._tree, signals, probes, settings.grace_s)
        signals.pass_on_to(self._tree.pass_on)
        patience = Patience(settings.patience_s, settings.max_quiet_s)
        run_id = f"{settings.run_id}-restart{restarts.count}" if settings.run_id and restarts.count else settings.run_id
        self._folder = folder = RunFolder(settings.folder, run_id or new_run_name())
        identity = identify(run_id, command, os.environ)
        self._exchange = exchange = Exchange(settings.folder, identity, folder.node, bool(settings.notifier))
        self._file = file = ProgressFile(settings.progress_file)
        self._watch = Watch(
            self._tree, probes, file, patience, command, lambda: len(signals.received) + signals.continued, exchange
        )
        self._alarm, memory = Alarm(settings.notifier, exchange), HangHistory(folder, command)
        self._messages = Messages(folder, settings.files, probes, exchange, self._alarm, memory, restarts.notes)
        self._probe_check, name = ProbeCheck(self._tree), identity.run_id or folder.path.name
        self._metrics = (
            MetricsFile(settings.metrics, name, folder.node, self._messages.complain) if settings.metrics else None
        )
        self._ready: tuple[Assessment, float] | None = None
        """The hang that we will stop once the other nodes have their evidence, and since when."""
        self._heard = self._own_errors = 0
        self._held: Assessment | None = None
        """The stall that the job was in when it was asked to end."""
        self._stopping: Literal["hang", "interrupt"] | None = None
        self._unkillable: list[int] = []

    def run(self) -> int | None:
        """Returns the exit status, or None if the command is to be started again."""
        while self._tree.status is None and not self._stopping:
            self._wait()
            self._hear_signals()
            if self._tree.status is None and not self._stopping and self._own_errors < _MAX_OWN_ERRORS:
                try:
                    self._tick()
                except Exception as error:  # A fault of ours must not cost the job its supervisor.
                    self._report_internal_error(error)
        if self._ready and not self._stopping and self._tree.status and not self._signals.count(*ENDING):
            self._stopping, self._held = "hang", self._ready[0]  # Another node was quicker to stop its part.
        self._exchange.declare(stopping=self._stopping == "hang")
        if self._stopping == "hang":
            self._exchange.wait_for_peers_to_stop()
        self._watch.pacer.finish()
        closing = self._end_processes()
        status = 1 if self._tree.status is None else self._tree.status
        outcome: int | None = STOPPED_A_HANG if self._stopping == "hang" else status if status >= 0 else 128 - status
        try:
            ending = Ending(status, self._ending_signal(status), self._stopping == "hang")
            if news := self._watch.last_news(ending):
                self._announce(news)
            assessment = self._watch.conclude(ending, self._held, self._is_asked_to_end)
            self._messages.record(assessment, final=True)
            self._gauge(assessment.diagnosis, urgent=True, running=False)
            if assessment.diagnosis.verdict == "hung" and not ending.signal:
                outcome, closing = self._after_a_hang(assessment, outcome, closing)
            self._messages.sign_off(assessment, closing)
            self._alarm.settle(self._is_asked_to_end)
        except Exception as error:
            self._report_internal_error(error)
        self._exchange.leave(worth_keeping=status != 0)
        return outcome

    def _is_asked_to_end(self) -> bool:
        return self._signals.count(*ENDING) > 0

    def _after_a_hang(self, assessment: Assessment, outcome: int | None, closing: str) -> tuple[int | None, str]:
        """Whether we stopped it or its own time-out ended it."""
        if self._settings.on_hang == "stop" and self._exchange.stopped_elsewhere:
            return STOPPED_A_HANG, closing
        if self._settings.on_hang != "restart":
            return outcome, closing
        if not self._stopping:
            closing, self._unkillable = "The job's own time-out ended it.", stop(self._shutdown)
        if self._unkillable:
            return STOPPED_A_HANG, f"{closing} It cannot be restarted while one of its processes is left."
        hang = hang_record_of(assessment.evidence, assessment.diagnosis)
        again, why = self._restarts.decide(hang, self._exchange.spans_nodes, shown(self._folder.path))
        return None if again else STOPPED_A_HANG, f"{closing} {why}"

    def _report_internal_error(self, error: Exception) -> None:
        self._own_errors += 1
        if self._own_errors == 1:
            say(f"{describe_own_error(error)}. The job is not affected.")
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
        self._apply_policy()
        if self._ready and on_due_stop(self._ready[1], time.monotonic(), self._others()) == "stop":
            self._stopping, self._held = "hang", self._ready[0]
            self._messages.record(self._held)
        elif news:
            self._announce(news)
        self._alarm.attend()
        self._probe_check.attend(self._watch.progress.statuses)
        self._gauge(self._watch.reported.diagnosis if self._watch.reported else Diagnosis("healthy"), news is not None)
        received = self._signals.received
        if received and self._watch.advanced_at > received[-1].time + _SURVIVED_S:
            received.clear()
            self._heard, self._held = 0, None

    def _gauge(self, diagnosis: Diagnosis, urgent: bool, running: bool = True) -> None:
        if self._metrics:
            stragglers = self._watch.pacer.stragglers
            self._metrics.update(Gauges(diagnosis, stragglers, self._watch.quiet_for_s, running, time.time()), urgent)

    def _apply_policy(self) -> None:
        watch, exchange, stops = self._watch, self._exchange, self._settings.on_hang != "report"
        assessment = watch.latest if watch.latest is not self._held else None
        holds = stops and assessment is not None and (watch.may_stop() or exchange.stopped_elsewhere)
        was, since = self._ready or (None, None)
        since = stop_due_since(self._settings.on_hang, watch.hung, holds, since, time.monotonic())
        assessment = assessment if holds else was
        self._ready = (assessment, since) if assessment and since is not None else None
        exchange.declare(alarmed=watch.hung, ready=self._ready is not None or (watch.hung and not stops))

    def _others(self) -> OtherNodes:
        exchange = self._exchange
        if not exchange.spans_nodes:
            return OtherNodes()
        exchange.listen_if_due()
        ready = exchange.has_lost_the_store or (exchange.sees_all_ranks and exchange.all_are(lambda beat: beat.ready))
        return OtherNodes(ready, exchange.stopped_elsewhere, exchange.grace_s)

    def _announce(self, news: News) -> None:
        self._messages.record(news.assessment)
        if news.retracts:
            self._messages.retract(news.assessment, news.retracts)
        elif news.assessment.diagnosis.verdict == "healthy":
            self._messages.name_stragglers(news.assessment)
        elif self._ready:
            grace = f"{self._exchange.grace_s:.0f} s"
            why = news.assessment.diagnosis.findings[0].summary
            say(f"{why} The job will be stopped once the other nodes have their evidence, or in {grace}.")
        elif self._watch.hung and self._settings.on_hang != "report":
            self._messages.report(news.assessment, f"The job is still running. {self._watch.why_not_stopped()}")
        else:
            self._messages.report(
                news.assessment, "The job is still running." if self._watch.hung else "Still watching."
            )
        self._file.discount()

    def _hear_signals(self) -> None:
        fresh = self._signals.received[self._heard :]
        self._heard += len(fresh)
        numbers = {received.number for received in fresh}
        if numbers & ENDING and (news := self._watch.catch_up()):
            self._announce(news)
        if numbers & ENDING and self._held is None and self._watch.latest:
            self._held = self._watch.latest
            if not self._watch.hung:
                self._messages.record(self._held)
                self._messages.report_at_a_signal(self._held)
        if signal.SIGINT in numbers:
            self._hear_ctrl_c()

    def _hear_ctrl_c(self) -> None:
        if self._watch.hung:
            self._shutdown.note_hang(self._held.own if self._held else None)
            if no_work_follows(self._shutdown):
                self._stopping = "hang"
        elif self._shutdown.is_hurried:
            self._stopping = "interrupt"

    def _ending_signal(self, status: int) -> int | None:
        numbers = (received.number for received in self._signals.received)
        return next((n for n in numbers if n in ENDING or status in (-n, 128 + n)), None)

    def _end_processes(self) -> str:
        """Returns what to tell the user about it."""
        tree, closing, left = self._tree, "", []
        if self._watch.hung and (assessment := self._held or self._watch.latest):
            self._shutdown.note_hang(assessment.own)
        if self._stopping:
            why = "The job is hung. Stopping it" if self._stopping == "hang" else "Stopping the job"
            unless = "" if self._shutdown.is_hurried else " unless it is saving"
            say(f"{why}: TERM, and KILL in {self._shutdown.stop_grace_s:g} s{unless}.")
            closing, left = "The job was stopped.", stop(self._shutdown)
        elif self._signals.received:
            left = clear_leftovers(self._shutdown)
        elif tree.status and (living := tree.living()):
            closing = f"Process {living[0].pid} outlives the command: see `whyhang attach {living[0].pid}`."
        self._unkillable = left
        if left:
            closing += (
                f" Process {', '.join(map(str, left[:8]))} does not end even on KILL: a driver or mount holds it."
            )
        return closing.strip()
