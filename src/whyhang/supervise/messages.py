"""What the user of `whyhang run` is told, and what is saved, as a job goes on."""

import logging
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from whyhang.cluster.exchange import Exchange
from whyhang.collect.probe_files import TIMEOUT_PREFIX, ProbeFolder
from whyhang.model import Diagnosis, Recovery
from whyhang.model.debugging import suppressed
from whyhang.model.quantities import duration
from whyhang.supervise.alarm import Alarm
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.hang_history import HangHistory, hang_record_of
from whyhang.supervise.outputs import ReportFiles, evidence_note, report_text, say, warnings_text, write_stderr
from whyhang.supervise.pythonpath import lost_default_notes
from whyhang.supervise.runs import RunFolder
from whyhang.supervise.termination_log import TerminationLog

logger = logging.getLogger(__name__)

_MAX_NOTICES = 3
"""How many stalls that are no hang are reported. After these, only one twice as long as any before is."""
_MAX_STRAGGLERS = 2
"""How many stragglers one line names."""
_FOR_EXPLAIN = (
    "Not every node could be reached, so the next line holds this node's evidence. "
    "`whyhang explain` on all the nodes' logs puts them together."
)


class Messages:
    def __init__(
        self,
        *,
        folder: RunFolder,
        files: ReportFiles,
        probes: ProbeFolder,
        exchange: Exchange,
        alarm: Alarm,
        history: HangHistory,
        restart_notes: Sequence[str],
    ) -> None:
        self._folder = folder
        self._files = files
        self._probes = probes
        self._exchange = exchange
        self._alarm = alarm
        self._history = history
        self._restart_notes = tuple(restart_notes)
        self._termination_log = TerminationLog()
        self._has_summary_line = False
        """The log has a summary line of the present stall."""
        self._has_explained_summary_lines = False
        self._evidence_note = ""
        self._reported_gists: set[Hashable] = set()
        self._standing_gist: Hashable = None
        """The gist of the last report, until that is retracted."""
        self._notices = 0
        self._longest_reported_s = 0.0
        self._complaints: set[str] = set()

    def record(self, assessment: Assessment, final: bool = False) -> None:
        """Save the evidence, write the report files and queue a notification. Only failures are printed."""
        verdict = assessment.diagnosis.verdict
        ended_well = final and verdict == "healthy" and not assessment.diagnosis.warnings
        shared_name = self._exchange.shared_name
        if shared_name:
            self._folder.share(shared_name, prunes=0 in self._exchange.node_ranks.members)
        dumps = {} if ended_well else self._timeout_dumps()
        failure = self._folder.save(assessment.evidence_to_save, ended_well, dumps)
        assessment = self._with_notes(assessment)

        saved_in = None
        self._evidence_note = evidence_note(self._folder.path, failure)
        if not failure:
            saved_in = self._folder.path
            if verdict == "hung":
                self._history.save(hang_record_of(assessment.evidence, assessment.diagnosis))
            else:
                self._history.forget()
            if shared_name:  # `explain` goes by this from a log to the evidence.
                self._evidence_note += f" (node {self._folder.node})"
        for complaint in self._files.write(assessment.evidence, assessment.diagnosis, saved_in):
            self.complain(complaint)
        self._termination_log.write(assessment.diagnosis)
        self._alarm.note(assessment, saved_in)

    def complain(self, sentence: str) -> None:
        """Tell the user of a failure of ours, once."""
        if sentence not in self._complaints:
            self._complaints.add(sentence)
            say(sentence)

    def report(self, assessment: Assessment, closing: str) -> None:
        """Print the report of a stall, unless it is a repeat, such as each epoch's slow checkpoint."""
        diagnosis = assessment.diagnosis
        gist = _gist(diagnosis)
        quiet_for_s = diagnosis.quiet_for_s or 0
        is_hung = diagnosis.verdict == "hung"
        is_new = gist not in self._reported_gists
        is_worth_a_notice = self._notices < _MAX_NOTICES or quiet_for_s >= 2 * self._longest_reported_s
        if gist == self._standing_gist or not (is_hung or (is_new and is_worth_a_notice)):
            logger.debug("The %s report is not printed: new: %s; notices: %d", diagnosis.verdict, is_new, self._notices)
            return
        self._reported_gists.add(gist)
        self._standing_gist = gist
        if not is_hung:
            self._notices += 1
        self._longest_reported_s = max(self._longest_reported_s, quiet_for_s)
        if diagnosis.verdict != "slow":
            self._print_summary_line(assessment)
        if is_new:
            self._print_report(assessment, closing, brief=diagnosis.verdict == "slow")
        else:
            say(f"HUNG again, as reported before. {closing}")

    def report_at_a_signal(self, assessment: Assessment) -> None:
        """Print what is known now, since we may be killed before the job has ended."""
        self._print_summary_line(assessment)
        self._print_report(assessment, "This is what was known when the signal came.")

    def retract(self, assessment: Assessment, recovery: Recovery) -> None:
        """Take back the report of a stall that has ended."""
        if self._has_summary_line:
            self._print_summary_line(assessment)
        if self._standing_gist:
            retraction = " The report of a hang is retracted." if recovery.reported_as == "hung" else ""
            say(f"The job has resumed, after {duration(recovery.quiet_for_s)} of quiet.{retraction}")
        self._standing_gist = None
        self._has_summary_line = False
        self._alarm.retract(assessment, self._folder.path)

    def report_stragglers(self, assessment: Assessment) -> None:
        say(f"{_describe_stragglers(assessment.diagnosis)} The job goes on.")

    def warn(self, assessment: Assessment, job_goes_on: bool) -> None:
        """Print the warnings in full. The last line has only their summary."""
        closing = f"The job goes on. {self._evidence_note}".strip() if job_goes_on else ""
        write_stderr(f"\n{warnings_text(assessment.diagnosis, closing=closing, fd=2)}\n")

    def report_the_end(self, assessment: Assessment, closing: str) -> None:
        """Print the final answer. Call `record` first.

        The answer comes last even if it was given before, since a launcher's traceback has buried it.
        """
        diagnosis = assessment.diagnosis
        if diagnosis.verdict != "healthy":
            if not closing and self._standing_gist:
                closing = "The job has ended."
            self._print_summary_line(assessment)
            self._print_report(assessment, closing)
            return
        if self._has_summary_line:
            without_processes = replace(assessment.own, processes=())
            self._print_summary_line(assessment._replace(own=without_processes))
        steps = f" in {diagnosis.step:,} steps" if diagnosis.step else ""
        since = " since the restart" if self._restart_notes else ""
        warnings = [f"WARNING: {warning.summary}" for warning in diagnosis.warnings]
        unseen = diagnosis.calls_not_compared
        sentences = [f"No hang{steps}{since}.", *warnings, _describe_stragglers(diagnosis), *unseen, closing]
        is_saved = self._evidence_note.startswith("Evidence")
        if diagnosis.stragglers or warnings or not is_saved:
            sentences.append(self._evidence_note)
        say(" ".join(sentence for sentence in sentences if sentence))

    def _with_notes(self, assessment: Assessment) -> Assessment:
        """Add the notes that only the supervisor can give: on PYTHONPATH, earlier hangs and restarts."""
        evidence = assessment.evidence
        diagnosis = assessment.diagnosis
        earlier_hangs: tuple[str, ...] = ()
        if diagnosis.verdict == "hung":
            earlier_hangs = self._history.notes(hang_record_of(evidence, diagnosis), evidence.peers or ())
        notes = (*lost_default_notes(evidence), *earlier_hangs, *self._restart_notes, *diagnosis.notes)
        return assessment._replace(diagnosis=replace(diagnosis, notes=notes))

    def _print_report(self, assessment: Assessment, closing: str, brief: bool = False) -> None:
        diagnosis = self._with_notes(assessment).diagnosis
        if brief:
            findings = tuple(replace(finding, evidence=(), next_steps=()) for finding in diagnosis.findings[:1])
            diagnosis = replace(diagnosis, findings=findings, gaps=(), notes=(), recoveries=(), stragglers=())
        closing = f"{closing} {self._evidence_note}".strip()
        text = report_text(assessment.evidence, diagnosis, closing=closing, fd=2)
        write_stderr(f"\n{text}\n")

    def _print_summary_line(self, assessment: Assessment) -> None:
        """Put this node's evidence in its log, if only logs can merge the nodes, or to replace an earlier line."""
        needs_logs_to_merge = self._exchange.spans_nodes and not assessment.covers_all_nodes
        if not (self._has_summary_line or needs_logs_to_merge):
            return
        from whyhang.cluster.summary import summary_line

        if not self._has_explained_summary_lines:
            say(_FOR_EXPLAIN)
        self._has_explained_summary_lines = True
        self._has_summary_line = True
        write_stderr("\n" + summary_line(assessment.evidence_to_save))

    def _timeout_dumps(self) -> dict[str, bytes]:
        """Return the Flight Recorder dumps that torch's watchdog has written, by name."""
        with suppressed(OSError):
            return {path.name: path.read_bytes() for path in self._probes.path.glob(f"{TIMEOUT_PREFIX}*")}
        return {}


def _describe_stragglers(diagnosis: Diagnosis) -> str:
    return " ".join(straggler.summary for straggler in diagnosis.stragglers[:_MAX_STRAGGLERS])


def _gist(diagnosis: Diagnosis) -> Hashable:
    """Return what a stall is known again by. Work moves from line to line, so a slow one goes by its function."""
    if diagnosis.verdict != "slow":
        return diagnosis.gist
    if not diagnosis.findings:
        return ()
    finding = diagnosis.findings[0]
    function = (finding.stuck_at.file, finding.stuck_at.function) if finding.stuck_at else None
    is_explained = finding.cause != "unknown"  # A slow import must not silence a later notice about the same script.
    return finding.culprit_ranks, function, is_explained
