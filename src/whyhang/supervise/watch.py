"""Watching one job: noticing that it is quiet, capturing it, and deciding when there is something to say."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.progress import Progress
from whyhang.model.diagnosis import Diagnosis
from whyhang.model.evidence import Ending, Evidence, Recovery, Stall
from whyhang.supervise.patience import Patience
from whyhang.supervise.tree import Tree

if TYPE_CHECKING:
    from whyhang.supervise.inquiry import Inquiry

_SWEEP_S = 5.0
_MAX_RECOVERIES = 50


class Look(NamedTuple):
    evidence: Evidence
    diagnosis: Diagnosis


class News(NamedTuple):
    look: Look
    retracts: Recovery | None = None


class Watch:
    def __init__(
        self, tree: Tree, probes: ProbeFolder, patience: Patience, command: list[str], disturbances: Callable[[], int]
    ) -> None:
        """`disturbances` counts what spoils a capture if it happens meanwhile: signals, and being suspended."""
        self._tree, self._probes, self._patience, self._command = tree, probes, patience, command
        self._disturbances = disturbances
        self.progress = Progress(probes)
        self.advanced_at = self._quiet_since = self._swept_at = time.monotonic()
        self._due_at = self._quiet_since + patience.first_look_s
        self._inquiry: Inquiry | None = None
        self._recoveries: list[Recovery] = []
        self.latest: Look | None = None
        """Of the stall that is going on."""
        self.reported: Look | None = None
        """What the user was last told of it."""

    def tick(self) -> News | None:
        now = time.monotonic()
        for pid in self.progress.newly_ended():
            self._tree.note_exit(pid)
        if now - self._swept_at > _SWEEP_S:
            self._swept_at = now
            self.progress.sweep()
        if self.progress.advanced(doubt=self.latest is not None):
            return self._advance()
        return self._look() if now >= self._due_at else None

    def restart_clock(self) -> None:
        """Time spent suspended shows nothing about the job."""
        self._quiet_since, self._inquiry = time.monotonic(), None
        self._due_at = self._quiet_since + self._patience.first_look_s

    @property
    def hung(self) -> bool:
        return self.reported is not None and self.reported.diagnosis.verdict == "hung"

    def may_stop(self) -> bool:
        """Without a proof, stopping takes more patience than reporting."""
        if not (self.hung and self.latest and self._inquiry):
            return False
        return self._inquiry.holds_with(self.latest, self._patience.before_stopping_s)

    def _advance(self) -> News | None:
        self.advanced_at = time.monotonic()
        self._patience.learn(self.advanced_at - self._quiet_since)
        news = self._retract()
        self.latest = None
        self.restart_clock()
        return news

    def _retract(self) -> News | None:
        if self.reported is None:
            return None
        was, self.reported = self.reported.diagnosis, None
        quiet = max(time.monotonic() - self._quiet_since, was.quiet_for_s or 0)
        recovery = Recovery(round(quiet, 1), was.verdict, was.findings[0].summary, was.step)
        self._recoveries = [*self._recoveries, recovery][-_MAX_RECOVERIES:]
        evidence = self._stamped(Evidence("run", taken_at=time.time()))
        return News(
            Look(evidence, Diagnosis("healthy", step=self.progress.step, recoveries=evidence.recoveries)), recovery
        )

    def _look(self) -> News | None:
        inquiry, began, disturbances = self._open_inquiry(), time.monotonic(), self._disturbances()
        sample = inquiry.sample(self._tree.processes(), self._tree.exits)
        self._tree.reap()
        if self.progress.advanced(doubt=True):
            return self._advance()
        if self._tree.status is not None or self._disturbances() != disturbances:
            return None
        if inquiry.is_suspended(sample):
            self.restart_clock()
            return None
        retraction = None
        if inquiry.advances_unprobed(sample):
            retraction, self._quiet_since = self._retract(), time.monotonic()
        now, patience = time.monotonic(), self._patience
        stall = Stall(now - self._quiet_since, inquiry.samples, patience.before_reporting_s, patience.max_quiet_s)
        stall = replace(stall, watched_for_s=inquiry.watched_for_s)
        self.latest = look = Look(*inquiry.judge(self._stamped(replace(sample, stall=stall))))
        pause = patience.next_look_in_s(stall, look.diagnosis.idle_for_s, now - began, self.hung)
        self._due_at = time.monotonic() + (1.0 if inquiry.awaits_confirmation else pause)
        return retraction or (None if inquiry.awaits_confirmation else self._news(look, stall))

    def _news(self, look: Look, stall: Stall) -> News | None:
        """A hang at once; anything else once, when patience runs out."""
        diagnosis, idle = look.diagnosis, look.diagnosis.idle_for_s
        if diagnosis.verdict == "hung":
            is_news = not self.hung
        elif self.hung:
            return self._retract() if diagnosis.verdict == "slow" else None
        else:
            settled = diagnosis.verdict == "slow" or idle is None or idle >= stall.patience_s
            is_news = self.reported is None and settled and stall.quiet_for_s >= stall.patience_s and stall.samples > 1
        if is_news:
            self.reported = look
        return News(look) if is_news else None

    def _open_inquiry(self) -> "Inquiry":
        from whyhang.supervise.inquiry import Inquiry  # A short, healthy job never needs the analysis.

        self._inquiry = self._inquiry or Inquiry(self._probes, "run")
        return self._inquiry

    def _stamped(self, evidence: Evidence) -> Evidence:
        from whyhang.supervise.inquiry import with_command

        return replace(with_command(evidence, self._command), recoveries=tuple(self._recoveries))

    def conclude(self, ending: Ending, held: Look | None = None) -> Look:
        """The last word on a job that has ended. `held` is the stall that a signal or we ourselves ended."""
        from whyhang.supervise.endings import last_word

        if ending.status == 0 and not ending.signal and not ending.stopped_by_whyhang:
            self._retract()
        inquiry = self._open_inquiry()
        remains = self._stamped(inquiry.sample([], self._tree.exits))
        stall = held or self.latest
        return Look(*last_word(remains, ending, stall.evidence if stall else None, self.hung))
