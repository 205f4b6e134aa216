"""What the user of `whyhang run` is told, and what is saved, as a job goes on."""

import contextlib
import os
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from whyhang.cluster.exchange import Exchange
from whyhang.collect.probe_files import TIMEOUT_PREFIX, ProbeFolder
from whyhang.model import Recovery
from whyhang.supervise.alarm import Alarm
from whyhang.supervise.assessment import Look
from whyhang.supervise.memory import Memory, mark_of
from whyhang.supervise.outputs import ReportFiles, report_text, say, tell, whereabouts
from whyhang.supervise.runs import RunFolder


class Messages:
    def __init__(
        self,
        folder: RunFolder,
        files: ReportFiles,
        probes: ProbeFolder,
        exchange: Exchange,
        alarm: Alarm,
        memory: Memory,
        notes: Sequence[str],
    ) -> None:
        """`notes` go into every report."""
        self._folder, self._files, self._probes = folder, files, probes
        self._exchange, self._alarm, self._memory, self._notes = exchange, alarm, memory, tuple(notes)
        self._summarised = False
        self._whereabouts = ""
        self._told: set[Hashable] = set()
        self._standing: Hashable = None
        self._complaints: set[str] = set()

    def record(self, look: Look, final: bool = False) -> None:
        healthy = final and look.diagnosis.verdict == "healthy"
        if name := self._exchange.shared_name:
            self._folder.share(name, prunes=0 in self._exchange.seat.members)
        failure = self._folder.save(look.saved, healthy, {} if healthy else self._timeout_dumps())
        look, saved_in = self._with_notes(look), None if failure else self._folder.path
        if not failure:
            self._memory.keep(mark_of(look.evidence, look.diagnosis) if look.diagnosis.verdict == "hung" else None)
        self._whereabouts = whereabouts(self._folder.path, failure)
        for complaint in self._files.write(look.evidence, look.diagnosis, saved_in):
            if complaint not in self._complaints:
                self._complaints.add(complaint)
                say(complaint)
        self._alarm.note(look, saved_in)

    def _with_notes(self, look: Look) -> Look:
        evidence, diagnosis = look.evidence, look.diagnosis
        hung = diagnosis.verdict == "hung"
        recalled = self._memory.notes(mark_of(evidence, diagnosis), evidence.peers or ()) if hung else ()
        return look._replace(diagnosis=replace(diagnosis, notes=(*recalled, *self._notes, *diagnosis.notes)))

    def report(self, look: Look, closing: str) -> None:
        """A slow spell at a line that we have named before, such as each epoch's checkpoint, is not told again."""
        gist = _gist(look)
        if gist != self._standing and not (look.diagnosis.verdict == "slow" and gist in self._told):
            self._told.add(gist)
            self._standing = gist
            diagnosis, closing = self._with_notes(look).diagnosis, f"{closing} {self._whereabouts}".strip()
            tell("\n" + report_text(look.evidence, diagnosis, closing, fd=2) + "\n")
            if diagnosis.verdict != "slow" or not self._exchange.sees_all:
                self.summarise(look)

    def summarise(self, look: Look) -> None:
        """For `whyhang explain` to find in the log. A person at a terminal whose nodes all met has no use for it."""
        if self._exchange.spans and not (os.isatty(2) and self._exchange.sees_all):
            from whyhang.cluster.summary import summary_line

            self._summarised = True
            tell("\n" + summary_line(look.saved))

    def retract(self, look: Look, recovery: Recovery) -> None:
        from whyhang.model.quantities import duration

        if self._standing:
            wrong = " The report of a hang is retracted." if recovery.reported_as == "hung" else ""
            say(f"The job has resumed, after {duration(recovery.quiet_for_s)} of quiet.{wrong}")
        if self._summarised:
            self.summarise(look)
        self._standing, self._summarised = None, False
        self._alarm.retract(look, self._folder.path)

    def name_stragglers(self, look: Look) -> None:
        say(f"{_of_stragglers(look)} The job goes on.")

    def sign_off(self, look: Look, closing: str) -> None:
        """After `record`."""
        if look.diagnosis.verdict == "healthy":
            steps = f" in {look.diagnosis.step:,} steps" if look.diagnosis.step else ""
            is_of_use = look.diagnosis.stragglers or not self._whereabouts.startswith("Evidence")
            verdict = f"No hang{steps} since the restart." if self._notes else f"No hang{steps}."
            say(" ".join(filter(None, [verdict, _of_stragglers(look), closing, self._whereabouts * bool(is_of_use)])))
            if self._summarised:
                self.summarise(look._replace(own=replace(look.own, processes=())))
        elif _gist(look) == self._standing:
            say(f"{closing or 'The job has ended.'} {self._whereabouts}")
            if look.diagnosis.verdict != "hung" or not self._summarised:
                self.summarise(look)
        else:
            self._told.clear()
            self.report(look, closing)

    def _timeout_dumps(self) -> dict[str, bytes]:
        with contextlib.suppress(OSError):
            return {path.name: path.read_bytes() for path in self._probes.path.glob(f"{TIMEOUT_PREFIX}*")}
        return {}


def _of_stragglers(look: Look) -> str:
    return " ".join(straggler.summary for straggler in look.diagnosis.stragglers[:2])


def _gist(look: Look) -> Hashable:
    best = look.diagnosis.findings[:1]
    return look.diagnosis.verdict, tuple((f.culprit_ranks, f.went_wrong_at, f.stuck_at) for f in best)
