"""Watching one job: noticing that it is quiet, capturing it, and deciding when there is something to say."""

import ctypes
import gc
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from whyhang.cluster.exchange import Exchange
from whyhang.cluster.heartbeats import PERIOD_S
from whyhang.cluster.membership import has_ranks_elsewhere, node_ranks_of, node_ranks_of_probes
from whyhang.collect import procfs
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress
from whyhang.collect.progress_file import ProgressFile
from whyhang.model import Ending, Evidence, Recovery, Stall
from whyhang.model.quantities import duration
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.pacing import Pacer
from whyhang.supervise.patience import Patience
from whyhang.supervise.policy import on_verdict
from whyhang.supervise.tree import ProcessTree

if TYPE_CHECKING:
    from whyhang.analysis.stopping import Hold
    from whyhang.supervise.stall_monitor import StallMonitor

_SWEEP_S = 5.0
_SEATING_S = 1.0
_LONG_S = 60.0
_STORE_AFTER_S = 5.0
_MAX_RECOVERIES = 50
_TEARDOWN_S = 90.0
"""After a time-out, NCCL's watchdog may wait a minute for the ranks' dumps before it ends the process."""
_HOLDS: "dict[Hold, str]" = {
    "no_proof": "Without a proof, it is stopped after {patience} with no work.",
    "time_out": "It has set a short time-out, which it may catch, so it is not stopped before that has passed.",
    "work_beside_a_proof": "Something in it works, so it is stopped when that ends, or after {patience} of quiet.",
    "work": "Something in it works, so it is stopped only when that has ended, or at --max-quiet.",
}


class News(NamedTuple):
    assessment: Assessment
    retracts: Recovery | None = None


def _give_back_memory() -> None:
    """glibc keeps what the captures of a stall have used."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


class Watch:
    def __init__(
        self,
        tree: ProcessTree,
        probes: ProbeFolder,
        file: ProgressFile,
        patience: Patience,
        command: list[str],
        disturbances: Callable[[], int],
        exchange: Exchange,
    ) -> None:
        """`disturbances` counts what spoils a capture if it happens meanwhile: signals, and being suspended."""
        self._tree, self._probes, self._patience, self._command = tree, probes, patience, command
        self._disturbances, self._exchange, self._file = disturbances, exchange, file
        self._seated: set[int] = set()
        self._seated_at = 0.0
        self._judged_for_stopping: tuple[Assessment, Hold | None] | None = None
        self.progress = Progress(probes)
        self.pacer = Pacer(probes, exchange)
        self.advanced_at = self._quiet_since = self._swept_at = time.monotonic()
        self._due_at = self._quiet_since + patience.first_look_s
        self._monitor: StallMonitor | None = None
        self._has_looked = False
        self._recoveries: list[Recovery] = []
        self.latest: Assessment | None = None
        """Of the stall that is going on."""
        self._last_in_time: Assessment | None = None
        """Once a time-out has passed, captures show only how the job is torn down."""
        self._aborted_at: float | None = None
        """When the job moved again after a collective on a GPU had timed out."""
        self.reported: Assessment | None = None
        """What the user was last told of it."""

    def tick(self) -> News | None:
        now = time.monotonic()
        for pid in self.progress.newly_ended():
            self._tree.note_exit(pid)
        if now - self._swept_at > _SWEEP_S:
            self._swept_at = now
            self.progress.sweep()
            if self._has_looked and self._monitor is None:
                self._has_looked = False
                _give_back_memory()
        advanced = self.progress.advanced(doubt=self.latest is not None) | self._file.changed()
        self._set_ranks(now)
        self.pacer.tick(self.progress.statuses, advanced)
        if self._aborted_at is not None:
            return self._advance() if now - self._aborted_at > _TEARDOWN_S else None
        if advanced:
            return self._advance() or self._of_stragglers()
        if self._exchange.heard_progress() or (now >= self._due_at and self._exchange.followed_peer_advances()):
            return self._advance(elsewhere=True)
        return self._assess() if now >= self._due_at else None

    def catch_up(self) -> News | None:
        """Forgets a stall that has ended since the last look. A hang stays: a collective that fails is counted too."""
        has_ended = self.latest and not self.hung and self.progress.advanced(doubt=True) | self._file.changed()
        return self._advance() if has_ended else None

    def _set_ranks(self, now: float) -> None:
        """Tells the other nodes which ranks are ours, so that they can name them if we vanish."""
        pids = set(self.progress.statuses)
        if pids != self._seated or (not self._exchange.node_ranks.joined and now - self._seated_at > _SEATING_S):
            self._seated, self._seated_at = pids, now
            ranks = {pid: own for pid in sorted(pids) if (own := self._probes.facts(pid)) and own.rank is not None}
            if ranks:
                node_ranks = node_ranks_of_probes(ranks.values())
                self._exchange.set_ranks(node_ranks, has_ranks_elsewhere(node_ranks, procfs.environment(max(ranks))))

    def _set_ranks_from(self, sample: Evidence) -> None:
        node_ranks, environments = (
            node_ranks_of(sample),
            (p.environment for p in sample.processes if p.rank is not None),
        )
        self._exchange.set_ranks(node_ranks, has_ranks_elsewhere(node_ranks, next(environments, {})))

    def restart_clock(self) -> None:
        """Time spent suspended shows nothing about the job."""
        self._quiet_since, self._monitor = time.monotonic(), None
        self._due_at = self._quiet_since + max(self._patience.first_look_s, self._exchange.pause_s)
        self._exchange.end_stall()

    @property
    def hung(self) -> bool:
        return self.reported is not None and self.reported.diagnosis.verdict == "hung"

    @property
    def quiet_for_s(self) -> float:
        return time.monotonic() - self._quiet_since

    def may_stop(self) -> bool:
        return self._hold() is None

    def why_not_stopped(self) -> str:
        """For a user who has asked for a stop, and gets only a report."""
        hold = self._hold()
        return _HOLDS[hold].format(patience=duration(self._patience.before_stopping_s)) if hold else ""

    def _hold(self) -> "Hold | None":
        if not (self.hung and self.latest and self._monitor):
            return "no_proof"
        if self._aborted_at is not None:
            return "time_out"
        if self._judged_for_stopping is None or self._judged_for_stopping[0] is not self.latest:
            hold = self._monitor.hold_on(self.latest, self._patience.before_stopping_s)
            self._judged_for_stopping = self.latest, hold
        return self._judged_for_stopping[1]

    def _advance(self, elsewhere: bool = False) -> News | None:
        if not elsewhere:
            self._exchange.note_progress()
        if self._is_being_aborted():
            return None
        self.advanced_at = time.monotonic()
        self._patience.learn(self.advanced_at - self._quiet_since)
        news = self._retract()
        self.latest = self._last_in_time = self._judged_for_stopping = self._aborted_at = None
        self.restart_clock()
        if elsewhere:
            self._due_at = max(self._due_at, self._quiet_since + 1.5 * PERIOD_S)
        return news

    def _is_being_aborted(self) -> bool:
        """In torch 2.16 the watchdog aborts the communicator first, so the hosts run on until it ends the process.

        That is no recovery. A job that outlasts the teardown has recovered.
        """
        if self.latest is None:
            return False
        from whyhang.supervise.endings import timed_out_on_a_gpu

        if self._aborted_at is None and timed_out_on_a_gpu(self.latest.own, time.time()):
            self._aborted_at = time.monotonic()
            self._last_in_time = self._last_in_time or self.latest
        return self._aborted_at is not None and time.monotonic() - self._aborted_at <= _TEARDOWN_S

    def _retract(self) -> News | None:
        if self.reported is None:
            return None
        was, self.reported = self.reported.diagnosis, None
        quiet = max(self.quiet_for_s, was.quiet_for_s or 0)
        recovery = Recovery(round(quiet, 1), was.verdict, was.findings[0].summary, was.step)
        self._recoveries = [*self._recoveries, recovery][-_MAX_RECOVERIES:]
        return News(self.advancing(), recovery)

    def _of_stragglers(self) -> News | None:
        return News(self.advancing()) if self.pacer.has_news() else None

    def advancing(self) -> Assessment:
        from whyhang.diagnosing import diagnose

        evidence = self._stamped(Evidence("run", taken_at=time.time()))
        return Assessment(evidence, replace(diagnose(evidence), step=self.progress.step), evidence)

    def _assess(self) -> News | None:
        from whyhang.supervise.endings import reached_its_time_out

        monitor, began, disturbances = self._open_monitor(), time.monotonic(), self._disturbances()
        sample = monitor.sample(self._tree.processes(), self._tree.exits)
        self._tree.reap()
        if self.progress.advanced(doubt=True) | self._file.changed():
            return self._advance()
        if self._tree.status is not None or self._disturbances() != disturbances:
            return None
        if monitor.is_suspended(sample):
            self.restart_clock()
            return None
        retraction, exchange = None, self._exchange
        self._set_ranks_from(sample)
        if advances := monitor.advances_unprobed(sample):
            retraction, self._quiet_since = self._retract(), time.monotonic()
            exchange.note_progress()
            exchange.end_stall()
        elif exchange.is_listening or (exchange.may_have_peers and not self._is_at_work(monitor, sample)):
            exchange.listen()
            if exchange.heard_progress():
                return self._advance(elsewhere=True)
            if self.quiet_for_s >= min(self._limit_s / 2, _STORE_AFTER_S):
                exchange.join_store(sample)
        now, patience = time.monotonic(), self._patience
        stall = Stall(now - self._quiet_since, monitor.samples, patience.before_reporting_s, patience.max_quiet_s)
        stall = replace(stall, watched_for_s=monitor.watched_for_s)
        view = exchange.view(stall.patience_s)
        if self.latest and not self._last_in_time and reached_its_time_out(self.latest.own, sample):
            self._last_in_time = self.latest
        self.latest = assessment = monitor.judge(self._stamped(replace(sample, stall=stall)), view)
        if assessment.diagnosis.verdict == "healthy":  # A notebook at rest. The next cell starts a stall of its own.
            retraction, self._quiet_since, self.latest = retraction or self._retract(), time.monotonic(), None
        elif advances:
            self.latest = None
        else:
            exchange.publish(assessment.own)
            if view.settled and not monitor.awaits_confirmation:
                exchange.announce(assessment.evidence, assessment.diagnosis)
        stall = assessment.evidence.stall or stall
        pause = patience.next_look_in_s(stall, assessment.diagnosis.idle_for_s, now - began, self.hung)
        self._due_at = time.monotonic() + max(1.0 if monitor.awaits_confirmation else pause, exchange.pause_s)
        return retraction or (
            None if monitor.awaits_confirmation or not view.settled else self._news(assessment, stall)
        )

    @property
    def _limit_s(self) -> float:
        return min(self._patience.before_reporting_s, self._patience.max_quiet_s or _LONG_S, _LONG_S)

    def _is_at_work(self, monitor: "StallMonitor", sample: Evidence) -> bool:
        """A node that imports, compiles or saves has no need to read what the others do, until that takes long."""
        return self.quiet_for_s < self._limit_s / 2 and monitor.shows_work(sample)

    def _news(self, assessment: Assessment, stall: Stall) -> News | None:
        action = on_verdict(self.reported.diagnosis.verdict if self.reported else None, assessment.diagnosis, stall)
        if action != "report":
            return self._retract() if action == "retract" else None
        self.reported = assessment
        self.progress.mark()
        return News(assessment)

    def _open_monitor(self) -> "StallMonitor":
        from whyhang.supervise.stall_monitor import StallMonitor  # A short, healthy job never needs the analysis.

        self._has_looked = True
        self._monitor = self._monitor or StallMonitor(self._probes, "run", may_pause=True)
        return self._monitor

    def _stamped(self, evidence: Evidence) -> Evidence:
        from whyhang.supervise.stall_monitor import with_command

        evidence = self._exchange.with_node(with_command(evidence, self._command))
        return replace(evidence, recoveries=tuple(self._recoveries), paces=self.pacer.paces)

    def last_news(self, ending: Ending) -> News | None:
        """A job can resume and come to its end between two ticks. A wait that timed out was not overcome."""
        from whyhang.supervise.endings import ended_in_a_time_out

        if self.reported is None or ending.signal or ending.stopped_by_whyhang:
            return None
        if ending.status == 0:
            return self._retract()
        if not self.progress.turned_since_mark() or ended_in_a_time_out(self.reported.own, self._remains()):
            return None
        return self._advance()

    def _remains(self) -> Evidence:
        return self._stamped(self._open_monitor().sample([], self._tree.exits))

    def conclude(self, ending: Ending, held: Assessment | None, hurry: Callable[[], bool]) -> Assessment:
        """The last word on a job that has ended. `held` is the stall that a signal or we ourselves ended."""
        from whyhang.supervise.last_assessment import last_assessment

        monitor, remains = self._open_monitor(), self._remains()
        self._set_ranks_from(remains)
        stall = held or self._last_in_time or self.latest
        return last_assessment(remains, ending, stall, monitor.intact, self.hung, self._exchange, hurry)
