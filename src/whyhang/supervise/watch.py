"""Watching one job: noticing that it has stalled, capturing it, and deciding when there is something to say."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from whyhang.cluster.exchange import Exchange
from whyhang.cluster.heartbeats import PERIOD_S
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress
from whyhang.collect.progress_file import ProgressFile
from whyhang.model import Ending, Evidence, Recovery, Stall
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.memory import give_back_memory
from whyhang.supervise.pacing import Pacer
from whyhang.supervise.pairing_watch import PairingWatch
from whyhang.supervise.patience import Patience
from whyhang.supervise.policy import on_verdict
from whyhang.supervise.rank_publisher import RankPublisher
from whyhang.supervise.resting import Rest
from whyhang.supervise.time_out_tracker import TimeOutTracker
from whyhang.supervise.tree import ProcessTree

# The modules that need the analysis are imported where they are used: a short, healthy job never loads it.
if TYPE_CHECKING:
    from whyhang.analysis.stopping import Hold
    from whyhang.supervise.stall_monitor import StallMonitor

logger = logging.getLogger(__name__)

_SWEEP_S = 5.0
"""How often the probe files of ended processes are dropped, and memory is given back."""
_WORK_ALONE_S = 30.0
"""How long a node that works without progress goes on before it reads what the other nodes do."""
_STORE_AFTER_S = 5.0
"""How long a stall lasts before nodes with no shared folder meet in the job's store."""
_CONFIRM_AFTER_S = 1.0
"""The pause before the capture that is to confirm a hang."""
_PEER_PROGRESS_SHOWS_S = 1.5 * PERIOD_S
"""The time within which another node's further progress shows in its heartbeat."""
_SAMPLES_KEPT_AT_REST = 100
"""After this many captures of a job at rest, what they have gathered of its threads is dropped."""
_MAX_RECOVERIES = 50
"""How many retracted stalls the evidence lists."""


class Notice(NamedTuple):
    """Something to tell the user: a stall, its end, or a straggler."""

    assessment: Assessment
    retracts: Recovery | None = None


class Watch:
    def __init__(
        self,
        tree: ProcessTree,
        probes: ProbeFolder,
        progress_file: ProgressFile,
        patience: Patience,
        command: list[str],
        count_disturbances: Callable[[], int],
        exchange: Exchange,
    ) -> None:
        """Start the clock. A disturbance is what spoils a capture that is under way: a signal, or being suspended."""
        self._tree = tree
        self._probes = probes
        self._progress_file = progress_file
        self._patience = patience
        self._command = command
        self._count_disturbances = count_disturbances
        self._exchange = exchange
        self._ranks = RankPublisher(probes, exchange)
        self.progress = Progress(probes)
        self.pacer = Pacer(probes, exchange)
        self.pairing = PairingWatch(probes, exchange)
        self.advanced_at = time.monotonic()
        self._quiet_since = self.advanced_at
        self._swept_at = self.advanced_at
        self._capture_due_at = self._quiet_since + patience.first_capture_s
        self._monitor: StallMonitor | None = None
        self._rest = Rest()
        self._has_served = False
        self._has_memory_to_free = False
        self._recoveries: list[Recovery] = []
        self.latest: Assessment | None = None
        """The latest assessment of the stall that is going on."""
        self.reported: Assessment | None = None
        """What the user was last told of that stall."""
        self._time_outs = TimeOutTracker()
        self._hold_is_of: Assessment | None = None
        """The assessment for which `_hold` was worked out."""
        self._hold: Hold | None = None

    @property
    def hung(self) -> bool:
        """Whether a hang has been reported, and not retracted."""
        return self.reported is not None and self.reported.diagnosis.verdict == "hung"

    @property
    def quiet_for_s(self) -> float:
        return time.monotonic() - self._quiet_since

    def tick(self) -> Notice | None:
        """Read the job's progress, capture it if that is due, and return what there is to tell."""
        now = time.monotonic()
        for pid in self.progress.newly_ended():
            self._tree.note_exit(pid)
        if now - self._swept_at > _SWEEP_S:
            self._swept_at = now
            self._sweep()
        advanced = self._has_advanced(doubt=self.latest is not None or self._rest.goes_on)
        self._ranks.from_probes(self.progress.statuses, now)
        self.pacer.tick(self.progress.statuses, advanced)
        if self._time_outs.is_aborted:
            return None if self._time_outs.is_in_teardown(now) else self._end_stall()
        if self._rest.goes_on:
            self._quiet_since = now  # A rest is no stall, however long the next capture is in coming.
            if self._rest.is_disturbed(self.progress.statuses):
                self.restart_clock()
        if advanced:
            return self._end_stall() or self._straggler_notice()
        is_capture_due = now >= self._capture_due_at
        if self._exchange.heard_progress() or (is_capture_due and self._exchange.followed_peer_advances()):
            return self._end_stall(by_another_node=True)
        if is_capture_due and self.latest is None and self._rest.spares_a_capture(self.progress.statuses):
            self._go_on_resting()
            return None
        return self._capture() if is_capture_due else None

    def catch_up(self) -> Notice | None:
        """Forget a stall that has ended since the last tick. A hang stays: a collective that fails is counted too."""
        if self.latest and not self.hung and self._has_advanced(doubt=True):
            return self._end_stall()
        return None

    def restart_clock(self) -> None:
        """Count the time without progress from now. Time spent suspended, for one, shows nothing about the job."""
        self._quiet_since = time.monotonic()
        self._monitor = None
        self._rest.end()
        self._capture_due_at = self._quiet_since + max(self._patience.first_capture_s, self._exchange.pause_s)
        self._exchange.end_stall()

    def may_stop(self) -> bool:
        return self.hold() is None

    def hold(self) -> "Hold | None":
        """Return what keeps the job from being stopped, or None if nothing does."""
        if not (self.hung and self.latest and self._monitor):
            return "no_proof"
        if self._time_outs.is_aborted:
            return "time_out"
        if self._hold_is_of is not self.latest:
            self._hold = self._monitor.hold_on(self.latest, self._patience.before_stopping_s)
            self._hold_is_of = self.latest
            logger.debug("What holds a stop: %s", self._hold or "nothing")
        return self._hold

    def last_retraction(self, ending: Ending) -> Notice | None:
        """Retract the report if the job resumed and then ended between two ticks. A time-out is no resuming."""
        from whyhang.supervise.endings import ended_in_a_time_out

        if self.reported is None or ending.signal or ending.stopped_by_whyhang:
            return None
        if ending.status == 0:
            return self._retract()
        if not self.progress.iterated_since_mark() or ended_in_a_time_out(self.reported.own, self._final_capture()):
            return None
        return self._end_stall()

    def conclude(self, ending: Ending, ended_stall: Assessment | None, is_hurried: Callable[[], bool]) -> Assessment:
        """Diagnose a job that has ended. `ended_stall` is the stall that a signal or we ourselves ended."""
        from whyhang.supervise.last_assessment import last_assessment

        monitor = self._open_monitor()
        final_capture = self._final_capture()
        self._ranks.from_capture(final_capture)
        long_rest = self._rest.that_timed_out(final_capture)
        return last_assessment(
            final_capture,
            ending,
            stall=ended_stall or long_rest or self._time_outs.last_in_time or self.latest,
            intact=monitor.intact,
            hung=self.hung,
            exchange=self._exchange,
            is_hurried=is_hurried,
        )

    def _sweep(self) -> None:
        self.progress.sweep()
        rests_for_long = self._rest.goes_on and self._capture_due_at - time.monotonic() > 2 * _SWEEP_S
        if self._has_memory_to_free and (self._monitor is None or rests_for_long):
            self._has_memory_to_free = False
            give_back_memory()

    def _has_advanced(self, doubt: bool) -> bool:
        """Whether a counter or the progress file has changed. Both are read, since each compares with its last call."""
        counters_moved = self.progress.advanced(doubt=doubt)
        file_changed = self._progress_file.changed()
        return counters_moved or file_changed

    def _end_stall(self, by_another_node: bool = False) -> Notice | None:
        """Take note of progress, and return the retraction of the stall's report if there was one."""
        if not by_another_node:
            self._exchange.note_progress()
        if self.latest:
            self._time_outs.note_progress(self.latest, now=time.monotonic(), wall_time=time.time())
            if self._time_outs.is_in_teardown(time.monotonic()):
                return None
            logger.debug("Progress after %.1f s; on another node: %s", self.quiet_for_s, by_another_node)
        self.advanced_at = time.monotonic()
        self._patience.learn(self.advanced_at - self._quiet_since)
        if any(status.only_serves and status.steps for status in self.progress.statuses.values()):
            self._note_serving()
        retraction = self._retract()
        self.latest = None
        self._time_outs = TimeOutTracker()
        self._hold_is_of = None
        self.restart_clock()
        if by_another_node:
            self._capture_due_at = max(self._capture_due_at, self._quiet_since + _PEER_PROGRESS_SHOWS_S)
        return retraction

    def _retract(self) -> Notice | None:
        if self.reported is None:
            return None
        reported = self.reported.diagnosis
        self.reported = None
        logger.debug("Retracting the verdict %s", reported.verdict)
        recovery = Recovery(
            quiet_for_s=round(max(self.quiet_for_s, reported.quiet_for_s or 0), 1),
            reported_as=reported.verdict,
            summary=reported.findings[0].summary,
            step=reported.step,
        )
        self._recoveries = [*self._recoveries, recovery][-_MAX_RECOVERIES:]
        return Notice(self.assess_advancing_job(), recovery)

    def _straggler_notice(self) -> Notice | None:
        return Notice(self.assess_advancing_job()) if self.pacer.take_notice() else None

    def assess_advancing_job(self) -> Assessment:
        """Return what is known of the job without a capture."""
        from whyhang.diagnosing import diagnose

        evidence = self._with_context(Evidence("run", taken_at=time.time()))
        diagnosis = replace(diagnose(evidence), step=self.progress.step)
        return Assessment(evidence, diagnosis, evidence)

    def _capture(self) -> Notice | None:
        """Capture the job, and diagnose it unless it has moved, ended or been disturbed meanwhile."""
        monitor = self._open_monitor()
        began_at = time.monotonic()
        disturbances = self._count_disturbances()
        sample = monitor.sample(self._tree.processes(), self._tree.exits)
        logger.debug("Capture %d took %.2f s", monitor.samples, time.monotonic() - began_at)
        self._tree.reap()
        if self._has_advanced(doubt=True):
            return self._end_stall()
        if self._tree.status is not None or self._count_disturbances() != disturbances:
            logger.debug("The capture is dropped: the job ended, or was signalled, while it was taken")
            return None
        if monitor.is_suspended(sample):
            logger.debug("The job is suspended, so the clock starts again")
            self.restart_clock()
            return None

        self._ranks.from_capture(sample)
        retraction = None
        advances = monitor.advances_unprobed(sample)
        if advances:
            logger.debug("The job advances, though no counter says so")
            retraction = self._retract()
            self._quiet_since = time.monotonic()
            self._exchange.note_progress()
            self._exchange.end_stall()
        elif self._should_listen(monitor, sample):
            self._exchange.listen()
            if self._exchange.heard_progress():
                return self._end_stall(by_another_node=True)
            if self.quiet_for_s >= min(self._work_alone_s, _STORE_AFTER_S):
                self._exchange.join_store(sample)
        return self._assess(monitor, sample, began_at=began_at, advances=advances, retraction=retraction)

    def _assess(
        self, monitor: "StallMonitor", sample: Evidence, *, began_at: float, advances: bool, retraction: Notice | None
    ) -> Notice | None:
        """Diagnose a capture, share it with the other nodes, plan the next, and return what there is to tell."""
        now = time.monotonic()
        stall = Stall(
            quiet_for_s=now - self._quiet_since,
            samples=monitor.samples,
            patience_s=self._patience.before_reporting_s,
            max_quiet_s=self._patience.max_quiet_s,
            watched_for_s=monitor.watched_for_s,
        )
        view = self._exchange.view(stall.patience_s)
        if self.latest:
            self._time_outs.note_capture(self.latest, sample)
        assessment = monitor.judge(self._with_context(replace(sample, stall=stall)), view)
        self.latest = assessment
        diagnosis = assessment.diagnosis
        is_sure = view.settled and not monitor.awaits_confirmation
        logger.debug(
            "Verdict %s after %.1f s without progress: patience %g s; awaits confirmation: %s; other nodes settled: %s",
            diagnosis.verdict,
            stall.quiet_for_s,
            stall.patience_s,
            monitor.awaits_confirmation,
            view.settled,
        )

        if diagnosis.verdict == "healthy":  # The next request, or the next cell, starts a stall of its own.
            retraction = retraction or self._retract()
            self._rest.note_capture(assessment, self.progress.statuses)
            self._note_serving()
            self._share_a_rest(assessment)
            self._go_on_resting()
            return retraction
        self._rest.end()
        if advances:
            self.latest = None
        else:
            self._exchange.publish(assessment.own)
            if is_sure:
                self._exchange.announce(assessment.evidence, diagnosis)

        stall = assessment.evidence.stall or stall
        pause_s = _CONFIRM_AFTER_S
        if not monitor.awaits_confirmation:
            pause_s = self._patience.next_capture_in_s(
                stall, idle_s=diagnosis.idle_for_s, cost_s=now - began_at, reported=self.hung
            )
        self._capture_due_at = time.monotonic() + max(pause_s, self._exchange.pause_s)
        if retraction:
            return retraction
        return self._notice_of(assessment, stall) if is_sure else None

    def _note_serving(self) -> None:
        """Forget the stalls of a server's start, which say nothing of its requests. A trainer's may come again."""
        if self._has_served:
            return
        self._has_served = True
        others = [status for status in self.progress.statuses.values() if not status.only_serves]
        if not any(status.steps or status.backwards for status in others):
            self._patience.forget()

    def _share_a_rest(self, assessment: Assessment) -> None:
        """Show the other nodes a server at rest. Their ranks wait for ours, and they cannot tell why by themselves."""
        if self._exchange.spans_nodes:
            self._exchange.listen()
            self._exchange.join_store(assessment.own)
            self._exchange.publish(assessment.own)
            self._exchange.announce(assessment.evidence, assessment.diagnosis)

    def _go_on_resting(self) -> None:
        self._quiet_since = time.monotonic()
        self.latest = None
        pause_s = self._rest.pause_s(self.progress.statuses, self._patience.before_reporting_s)
        self._capture_due_at = time.monotonic() + max(pause_s, self._exchange.pause_s)
        if self._monitor and self._monitor.samples >= _SAMPLES_KEPT_AT_REST:
            self._monitor = None

    @property
    def _work_alone_s(self) -> float:
        """`_WORK_ALONE_S`, or half of the user's limit if that is less."""
        limit_s = min(self._patience.before_reporting_s, self._patience.max_quiet_s or float("inf"))
        return min(limit_s / 2, _WORK_ALONE_S)

    def _should_listen(self, monitor: "StallMonitor", sample: Evidence) -> bool:
        """Whether to read what the other nodes do. One that imports, compiles or saves need not, until that is long."""
        if self._exchange.is_listening:
            return True
        if not self._exchange.may_have_peers:
            return False
        return self.quiet_for_s >= self._work_alone_s or not monitor.shows_work(sample)

    def _notice_of(self, assessment: Assessment, stall: Stall) -> Notice | None:
        told = self.reported.diagnosis.verdict if self.reported else None
        action = on_verdict(told, assessment.diagnosis, stall)
        if action == "wait":
            return None
        if action == "retract":
            return self._retract()
        logger.debug("Reporting the verdict %s", assessment.diagnosis.verdict)
        self.reported = assessment
        self.progress.mark()
        return Notice(assessment)

    def _open_monitor(self) -> "StallMonitor":
        from whyhang.supervise.stall_monitor import StallMonitor

        self._has_memory_to_free = True
        if self._monitor is None:
            self._monitor = StallMonitor(self._probes, "run", may_pause=True)
        return self._monitor

    def _with_context(self, evidence: Evidence) -> Evidence:
        """Add what only the supervisor knows: the command, the node, earlier stalls, paces and wrong pairs."""
        from whyhang.supervise.stall_monitor import with_command

        evidence = self._exchange.with_node(with_command(evidence, self._command))
        evidence = self.pairing.add_to(evidence)
        return replace(evidence, recoveries=tuple(self._recoveries), paces=self.pacer.paces)

    def _final_capture(self) -> Evidence:
        """Return what the probes and the exit statuses say of a job that has ended."""
        return self._with_context(self._open_monitor().sample([], self._tree.exits))
