"""One stall, from its first sample to its verdict. `run` and `attach` share it."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from whyhang.analysis.diagnose import in_native_code, possibly_spinning
from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import lost_a_peer, timed_out
from whyhang.analysis.live.states.side_threads import feed_the_job
from whyhang.analysis.live.states.unprobed import seems_to_advance
from whyhang.analysis.stopping import Hold, hold_on
from whyhang.analysis.verdict import has_run_out_of_time
from whyhang.cluster.view import ClusterView
from whyhang.collect import procfs
from whyhang.collect.deadline import within
from whyhang.collect.native_stacks import MAX_PROCESSES
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.sampler import Sampler
from whyhang.collect.scrubbing import scrub_command
from whyhang.diagnosing import diagnose
from whyhang.model import Check, Diagnosis, Event, Evidence, Exit, Gap, Process
from whyhang.model.secrets import known_secrets
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.endings import before_the_time_out, came_too_early

_EXTRAS_DEADLINE_S = 8.0
_MAX_PAUSES = 3
"""In one stall, each of `MAX_PROCESSES` processes. That covers a node's eight ranks, and then the culprit's helpers."""
_ALONE = ClusterView()


class StallMonitor:
    def __init__(self, probes: ProbeFolder | None, source: Literal["run", "attach"], may_pause: bool) -> None:
        """With `may_pause`, native frames are read when the job is hung, or may be."""
        self._pauses_left = _MAX_PAUSES if may_pause else 0
        self._paused: set[int | None] = set()
        self._sampler = Sampler(probes, source)
        self.samples = 0
        self.watched_for_s = 0.0
        self.awaits_confirmation = False
        """A proof counts once two captures in a row have shown it."""
        self._first_at: float | None = None
        self._proof: object = None
        self._previous: Evidence | None = None
        self.intact: Evidence | None = None
        """The last capture in which no rank had lost a peer."""
        self._extras: tuple[tuple[Event, ...], tuple[Gap, ...], tuple[Check, ...]] | None = None

    def sample(self, tree: Sequence[procfs.Stat], exits: Mapping[int, Exit] = {}) -> Evidence:
        began = time.monotonic()
        evidence = self._sampler.sample(tree, exits)
        self._first_at = self._first_at or time.monotonic()
        self.samples, self.watched_for_s = self.samples + 1, max(began - self._first_at, 0)
        return evidence

    def is_suspended(self, evidence: Evidence) -> bool:
        """As a whole: nobody is left running who could be waiting."""
        living = [process for process in evidence.processes if process.state != "exited"]
        members = [p for p in living if p.rank is not None] or [p for p in living if p.step is not None] or living
        everyone = len(members) >= max((process.world_size or 0 for process in members), default=1)
        return everyone and all(process.state == "stopped" for process in members)

    def advances_unprobed(self, evidence: Evidence) -> bool:
        """Where no counters tell, getting through a backward pass or a collective is progress. So is prefetching."""
        if self.is_fed_by_a_side_thread(evidence):
            return True
        return self._sampler.unprobed and seems_to_advance([p for p in evidence.processes if not p.probed])

    def is_fed_by_a_side_thread(self, evidence: Evidence) -> bool:
        return feed_the_job(evidence, self._sampler.side_batches.fetchers)

    def shows_work(self, evidence: Evidence) -> bool:
        """A first sample cannot show that there is none."""
        return self.samples < 2 or Graph(JobView(evidence)).idle_for() == 0

    def judge(self, evidence: Evidence, view: ClusterView = _ALONE) -> Assessment:
        if self._previous and came_too_early(self._previous, evidence):
            self._previous = self.intact = None
        if self._previous and timed_out(evidence):
            evidence = before_the_time_out(self._previous, evidence)
        elif self._previous and self._proof and view.spans_nodes and lost_a_peer(evidence):
            evidence = replace(self._previous, stall=evidence.stall)
        self._previous = evidence
        self.intact = self.intact if lost_a_peer(evidence) else evidence
        pauses_left = self._pauses_left
        assessment = self._tell_work_from_waiting(self._assess(evidence, view))
        best = assessment.diagnosis.findings[0] if assessment.diagnosis.verdict == "hung" and view.settled else None
        proof = assessment.diagnosis.gist if best else None
        is_new = proof not in (None, self._proof)
        self.awaits_confirmation = is_new and not _out_of_patience(assessment.evidence, assessment.diagnosis)
        self._proof = proof
        if best and self._sampler.holds_back:
            self._sampler.hung = self.awaits_confirmation = True
        if best and not self.awaits_confirmation:
            assessment = self.with_native_frames(assessment)
        if self._pauses_left < pauses_left and assessment.diagnosis.verdict == "hung":
            self.awaits_confirmation = True  # Native frames take seconds to read, in which the job may have gone on.
        if best and not self.awaits_confirmation and assessment.diagnosis.verdict == "hung" and self._extras is None:
            self._extras = _ask_once_hung(evidence, best.cause in ("transport", "gpu_fault"))
            if any(self._extras):
                assessment = self._assess(evidence, view)
        return assessment

    def _tell_work_from_waiting(self, assessment: Assessment) -> Assessment:
        """Before a job is called slow, see whether those who seem to work only spin in a wait for their GPUs."""
        stall = assessment.evidence.stall
        if stall is None or stall.quiet_for_s < stall.patience_s:
            return assessment
        while self._pauses_left and assessment.diagnosis.verdict == "slow":
            before, assessment = assessment, self._pause(assessment, possibly_spinning(assessment.evidence))
            if assessment is before:
                break
        return assessment

    def with_native_frames(self, assessment: Assessment) -> Assessment:
        """Read the native frames of those at the bottom of the wait graph. That is the stall's last pause."""
        if not self._pauses_left:
            return assessment
        read = self._pause(assessment, in_native_code(assessment.evidence))
        if read is not assessment:
            self._pauses_left = 0
        return read

    def _pause(self, assessment: Assessment, processes: Sequence[Process]) -> Assessment:
        """Read the native frames of the first few of these that are on this node and have not been read."""
        own = {(process.host, process.pid) for process in assessment.own.processes if process.pid not in self._paused}
        pids = [process.pid for process in processes if process.pid and (process.host, process.pid) in own]
        if not pids:
            return assessment
        self._pauses_left -= 1
        self._paused.update(pids[:MAX_PROCESSES])
        assert self._previous
        self._previous = self._sampler.with_native_stacks(self._previous, pids[:MAX_PROCESSES])
        return self._assess(self._previous, assessment.view)

    def _assess(self, evidence: Evidence, view: ClusterView) -> Assessment:
        own = self._with_extras(evidence)
        whole = view.merged_with(own)
        return Assessment(whole, view.answer or diagnose(whole), own, view)

    def hold_on(self, assessment: Assessment, patience_s: float) -> Hold | None:
        """What keeps someone with that much patience from stopping the job. None if nothing does."""
        evidence, stall = assessment.evidence, assessment.evidence.stall
        if (
            self.awaits_confirmation
            or not assessment.view.settled
            or assessment.diagnosis.verdict != "hung"
            or stall is None
        ):
            return "no_proof"
        if assessment.view.answer:
            return None if assessment.view.leader_is_ready else "no_proof"
        return hold_on(replace(evidence, stall=replace(stall, patience_s=max(patience_s, stall.patience_s))))

    def _with_extras(self, evidence: Evidence) -> Evidence:
        events, gaps, checks = self._extras or ((), (), ())
        machines = (*(replace(own, checks=checks) for own in evidence.machines[:1]), *evidence.machines[1:])
        return replace(evidence, machines=machines, events=(*evidence.events, *events), gaps=(*evidence.gaps, *gaps))


def _out_of_patience(evidence: Evidence, diagnosis: Diagnosis) -> bool:
    stall = evidence.stall
    if stall is None or (diagnosis.idle_for_s or 0) >= stall.patience_s:
        return True
    return has_run_out_of_time(stall)


def _ask_once_hung(
    evidence: Evidence, check_machine: bool
) -> tuple[tuple[Event, ...], tuple[Gap, ...], tuple[Check, ...]]:
    """A query can crash NCCL's RAS, so a job that may be healthy is never asked."""
    from whyhang.collect.ras import ask_ras
    from whyhang.doctor.checks import checks_for_hang

    machine = evidence.machines[0]
    ranks = [p for p in evidence.processes if p.host == machine.host and p.rank is not None and p.state == "alive"]
    pids = [process.pid for process in ranks if process.uses_gpu and process.pid]
    events, gaps = ask_ras(pids, _EXTRAS_DEADLINE_S) if pids else ((), ())
    checks: tuple[Check, ...] = ()
    if check_machine and ranks:
        given = (ranks[0].environment, ranks[0].versions, machine.gpus, evidence.events, machine.facts)
        with contextlib.suppress(TimeoutError):
            checks = within(_EXTRAS_DEADLINE_S, lambda: checks_for_hang(*given))
    return events, gaps, checks


def with_command(evidence: Evidence, command: Sequence[str], directory: str | None = None) -> Evidence:
    scrubbed = scrub_command(command, known_secrets(os.environ, command))
    return replace(evidence, command=scrubbed, directory=directory or procfs.link("/proc/self/cwd"))
