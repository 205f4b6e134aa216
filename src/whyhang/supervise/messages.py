"""What the user of `whyhang run` is told, and what is saved, as a job goes on."""

import contextlib
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from whyhang.cluster.exchange import Exchange
from whyhang.collect.probe_files import TIMEOUT_PREFIX, ProbeFolder
from whyhang.model import Recovery
from whyhang.model.quantities import duration
from whyhang.supervise.alarm import Alarm
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.hang_history import HangHistory, hang_record_of
from whyhang.supervise.outputs import ReportFiles, report_text, say, tell, whereabouts
from whyhang.supervise.pythonpath import lost_default
from whyhang.supervise.runs import RunFolder
from whyhang.supervise.termination_log import TerminationLog

_MAX_NOTICES = 3
"""Of stalls that are no hang. After these, only one that is twice as long as any before is told."""
_FOR_EXPLAIN = (
    "Not every node could be reached, so the next line holds this node's evidence. "
    "`whyhang explain` on all the nodes' logs puts them together."
)


class Messages:
    def __init__(
        self,
        folder: RunFolder,
        files: ReportFiles,
        probes: ProbeFolder,
        exchange: Exchange,
        alarm: Alarm,
        memory: HangHistory,
        notes: Sequence[str],
    ) -> None:
        """`notes` go into every report."""
        self._folder, self._files, self._probes = folder, files, probes
        self._exchange, self._alarm, self._memory, self._notes = exchange, alarm, memory, tuple(notes)
        self._termination_log = TerminationLog()
        self._summarised = self._has_explained = False
        self._whereabouts = ""
        self._told: set[Hashable] = set()
        self._standing: Hashable = None
        self._notices, self._longest_s = 0, 0.0
        self._complaints: set[str] = set()

    def record(self, assessment: Assessment, final: bool = False) -> None:
        healthy = final and assessment.diagnosis.verdict == "healthy"
        if name := self._exchange.shared_name:
            self._folder.share(name, prunes=0 in self._exchange.node_ranks.members)
        failure = self._folder.save(assessment.saved, healthy, {} if healthy else self._timeout_dumps())
        assessment, saved_in = self._with_notes(assessment), None if failure else self._folder.path
        if not failure:
            self._memory.keep(
                hang_record_of(assessment.evidence, assessment.diagnosis)
                if assessment.diagnosis.verdict == "hung"
                else None
            )
        self._whereabouts = whereabouts(self._folder.path, failure)
        if name and not failure:  # `explain` goes by this from a log to the evidence.
            self._whereabouts += f" (node {self._folder.node})"
        for complaint in self._files.write(assessment.evidence, assessment.diagnosis, saved_in):
            self.complain(complaint)
        self._termination_log.write(assessment.diagnosis)
        self._alarm.note(assessment, saved_in)

    def complain(self, sentence: str) -> None:
        if sentence not in self._complaints:
            self._complaints.add(sentence)
            say(sentence)

    def _with_notes(self, assessment: Assessment) -> Assessment:
        evidence, diagnosis = assessment.evidence, assessment.diagnosis
        hung = diagnosis.verdict == "hung"
        recalled = self._memory.notes(hang_record_of(evidence, diagnosis), evidence.peers or ()) if hung else ()
        notes = (*lost_default(evidence), *recalled, *self._notes, *diagnosis.notes)
        return assessment._replace(diagnosis=replace(diagnosis, notes=notes))

    def report(self, assessment: Assessment, closing: str) -> None:
        """What has been told before, such as each epoch's slow checkpoint, is not told again."""
        gist, diagnosis = _gist(assessment), assessment.diagnosis
        is_hung, is_new = diagnosis.verdict == "hung", gist not in self._told
        is_long = self._notices < _MAX_NOTICES or (diagnosis.quiet_for_s or 0) >= 2 * self._longest_s
        if gist == self._standing or not (is_hung or (is_new and is_long)):
            return
        self._told.add(gist)
        self._standing, self._notices = gist, self._notices + (not is_hung)
        self._longest_s = max(self._longest_s, diagnosis.quiet_for_s or 0)
        if diagnosis.verdict != "slow":
            self._summarise(assessment)
        if is_new:
            self._show(assessment, closing, brief=diagnosis.verdict == "slow")
        else:
            say(f"HUNG again, as reported before. {closing}")

    def report_at_a_signal(self, assessment: Assessment) -> None:
        """We may be killed before the job has ended."""
        self._summarise(assessment)
        self._show(assessment, "This is what was known when the signal came.")

    def _show(self, assessment: Assessment, closing: str, brief: bool = False) -> None:
        diagnosis, closing = self._with_notes(assessment).diagnosis, f"{closing} {self._whereabouts}".strip()
        if brief:
            findings = tuple(replace(finding, evidence=(), next_steps=()) for finding in diagnosis.findings[:1])
            diagnosis = replace(diagnosis, findings=findings, gaps=(), notes=(), recoveries=(), stragglers=())
        tell("\n" + report_text(assessment.evidence, diagnosis, closing, fd=2) + "\n")

    def _summarise(self, assessment: Assessment) -> None:
        """Only where the logs are the sole way to merge the nodes, or to take back a line that they already have."""
        if self._summarised or (self._exchange.spans_nodes and not assessment.has_met_the_others):
            from whyhang.cluster.summary import summary_line

            if not self._has_explained:
                say(_FOR_EXPLAIN)
            self._summarised = self._has_explained = True
            tell("\n" + summary_line(assessment.saved))

    def retract(self, assessment: Assessment, recovery: Recovery) -> None:
        if self._summarised:
            self._summarise(assessment)
        if self._standing:
            wrong = " The report of a hang is retracted." if recovery.reported_as == "hung" else ""
            say(f"The job has resumed, after {duration(recovery.quiet_for_s)} of quiet.{wrong}")
        self._standing, self._summarised = None, False
        self._alarm.retract(assessment, self._folder.path)

    def name_stragglers(self, assessment: Assessment) -> None:
        say(f"{_of_stragglers(assessment)} The job goes on.")

    def sign_off(self, assessment: Assessment, closing: str) -> None:
        """After `record`. The answer comes last, also if it was given before: a launcher's traceback has buried it."""
        if assessment.diagnosis.verdict != "healthy":
            self._summarise(assessment)
            self._show(assessment, closing or "The job has ended." * bool(self._standing))
            return
        if self._summarised:
            self._summarise(assessment._replace(own=replace(assessment.own, processes=())))
        steps = f" in {assessment.diagnosis.step:,} steps" if assessment.diagnosis.step else ""
        is_of_use = assessment.diagnosis.stragglers or not self._whereabouts.startswith("Evidence")
        verdict = f"No hang{steps} since the restart." if self._notes else f"No hang{steps}."
        say(" ".join(filter(None, [verdict, _of_stragglers(assessment), closing, self._whereabouts * bool(is_of_use)])))

    def _timeout_dumps(self) -> dict[str, bytes]:
        with contextlib.suppress(OSError):
            return {path.name: path.read_bytes() for path in self._probes.path.glob(f"{TIMEOUT_PREFIX}*")}
        return {}


def _of_stragglers(assessment: Assessment) -> str:
    return " ".join(straggler.summary for straggler in assessment.diagnosis.stragglers[:2])


def _gist(assessment: Assessment) -> Hashable:
    """Work moves from line to line, so a slow spell is known again by its function."""
    diagnosis = assessment.diagnosis
    if diagnosis.verdict != "slow":
        return diagnosis.gist
    return tuple(
        (f.culprit_ranks, f.stuck_at and (f.stuck_at.file, f.stuck_at.function)) for f in diagnosis.findings[:1]
    )
