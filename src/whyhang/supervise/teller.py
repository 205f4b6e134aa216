"""What the user of `whyhang run` is told, and what is saved, as a job goes on."""

import contextlib
from collections.abc import Hashable

from whyhang.collect.probe_files import TIMEOUT_PREFIX, ProbeFolder
from whyhang.model.evidence import Recovery
from whyhang.supervise.outputs import ReportFiles, report_text, say, shown, tell
from whyhang.supervise.runs import RunFolder
from whyhang.supervise.watch import Look


class Teller:
    def __init__(self, folder: RunFolder, files: ReportFiles, probes: ProbeFolder) -> None:
        self._folder, self._files, self._probes = folder, files, probes
        self._whereabouts = ""
        self._told: set[Hashable] = set()
        self._standing: Hashable = None
        self._complaints: set[str] = set()

    def record(self, look: Look, final: bool = False) -> None:
        healthy = final and look.diagnosis.verdict == "healthy"
        failure = self._folder.save(look.evidence, healthy, {} if healthy else self._timeout_dumps())
        where = shown(self._folder.path)
        self._whereabouts = f"Cannot save evidence in {where}: {failure}." if failure else f"Evidence: {where}"
        for complaint in self._files.write(*look, None if failure else self._folder.path):
            if complaint not in self._complaints:
                self._complaints.add(complaint)
                say(complaint)

    def report(self, look: Look, closing: str) -> None:
        """A slow spell at a line that we have named before, such as each epoch's checkpoint, is not told again."""
        gist = _gist(look)
        if gist != self._standing and not (look.diagnosis.verdict == "slow" and gist in self._told):
            self._told.add(gist)
            self._standing = gist
            tell("\n" + report_text(*look, f"{closing} {self._whereabouts}".strip(), fd=2) + "\n")

    def retract(self, recovery: Recovery) -> None:
        from whyhang.report.contents import duration

        if self._standing:
            wrong = " The report of a hang is retracted." if recovery.reported_as == "hung" else ""
            say(f"The job has resumed, after {duration(recovery.quiet_for_s)} of quiet.{wrong}")
        self._standing = None

    def sign_off(self, look: Look, closing: str) -> None:
        self.record(look, final=True)
        if look.diagnosis.verdict == "healthy":
            steps = f" in {look.diagnosis.step:,} steps" if look.diagnosis.step else ""
            unsaved = self._whereabouts if not self._whereabouts.startswith("Evidence") else ""
            say(" ".join(filter(None, [f"No hang{steps}.", closing, unsaved])))
        elif _gist(look) == self._standing:
            say(f"{closing or 'The job has ended.'} {self._whereabouts}")
        else:
            self._told.clear()
            self.report(look, closing)

    def _timeout_dumps(self) -> dict[str, bytes]:
        with contextlib.suppress(OSError):
            return {path.name: path.read_bytes() for path in self._probes.path.glob(f"{TIMEOUT_PREFIX}*")}
        return {}


def _gist(look: Look) -> Hashable:
    best = look.diagnosis.findings[:1]
    return look.diagnosis.verdict, tuple((f.culprit_ranks, f.went_wrong_at, f.stuck_at) for f in best)
