"""The report for a terminal or a log: the answer first, and all of it on one screen."""

from msgspec.structs import replace

from whyhang.model import Diagnosis, Gap
from whyhang.model.quantities import duration
from whyhang.report.findings import (
    ShownFinding,
    after_verdict,
    shown_findings,
    shown_warnings,
    verdict_word,
)
from whyhang.report.page import Page
from whyhang.report.text import printable

_COLOURS = {"healthy": "green", "slow": "yellow", "unknown": "yellow", "hung": "red", "failed": "red"}

# How many of each kind of line are shown, so that the report fits on one screen.
_MAX_EVIDENCE = 6
_MAX_EVIDENCE_IF_SLOW = 2
_MAX_STEPS = 3
_MAX_OTHER_FINDINGS = 2
_MAX_STRAGGLERS_BESIDE_A_FINDING = 2
_MAX_WARNINGS = 3
_MAX_GAPS = 3
_MAX_NOTES = 4

_TRY = "Try: "
_GAPS_OF_A_HEALTHY_JOB = ("pace", "cells", "pairing")
"""The kinds of gap that are worth telling when nothing is wrong."""


def render_terminal(
    diagnosis: Diagnosis, closing: str = "", width: int | None = None, watched: bool = False, all_notes: bool = False
) -> str:
    """Return the report, with colour codes. `watched` says that the stall began before whyhang came."""
    page = Page(width)
    is_slow = diagnosis.verdict == "slow"
    findings = shown_findings(diagnosis, 1 if is_slow else 1 + _MAX_OTHER_FINDINGS)
    best = findings[0] if findings else None
    page.add(_headline(diagnosis, best, watched), bold=True, colour=_COLOURS[diagnosis.verdict])

    if best:
        _add_best_finding(page, best, is_slow)
        for other in findings[1:]:
            page.add(other.summary, f"Also ({other.confidence}): ")
        for straggler in diagnosis.stragglers[:_MAX_STRAGGLERS_BESIDE_A_FINDING]:
            page.add(straggler.summary, "While it advanced: ")
        for warning in diagnosis.warnings[:_MAX_WARNINGS]:
            if warning.went_wrong_at is None or warning.went_wrong_at != diagnosis.findings[0].went_wrong_at:
                page.add(warning.summary, "Warning: ")
    else:
        for shown in shown_warnings(diagnosis, _MAX_WARNINGS):
            page.skip()
            _add_warning(page, shown, "Warning")
        for straggler in diagnosis.stragglers:
            page.add(straggler.summary, bold=True)

    notes = _notes(diagnosis)
    if not all_notes:
        notes = notes[:_MAX_NOTES]
    for note in notes:
        page.add(note, "Note: ")
    for gap in _gaps(diagnosis)[:_MAX_GAPS]:
        page.add(f"{gap.what} ({gap.why}). {gap.remedy}", "Not seen: ", dim=True)
    if closing:
        page.lines.append(printable(closing))  # Unwrapped, so that a path in it can be copied.
    return "\n".join(page.lines).rstrip()


def render_warnings(diagnosis: Diagnosis, closing: str = "", width: int | None = None) -> str:
    """Return only the warnings, with colour codes, for a job that has no verdict yet."""
    page = Page(width)
    for warning in shown_warnings(diagnosis, _MAX_WARNINGS):
        page.skip()
        _add_warning(page, warning, "whyhang: WARNING")
    if closing:
        page.lines.append(printable(closing))
    return "\n".join(page.lines).rstrip()


def short_answer(diagnosis: Diagnosis) -> str:
    """Return a few plain lines on a diagnosis that has a finding."""
    (best,) = shown_findings(diagnosis, 1)
    lines = [_headline(diagnosis, best, watched=False), best.summary]
    if best.whereabouts:
        lines.append(best.whereabouts)
    for place in best.places:
        lines.append(f"{place.title} {place.where}.")
    if best.next_steps:
        lines.append(_TRY + best.next_steps[0])
    return "".join(f"{printable(line)}\n" for line in lines)


def _headline(diagnosis: Diagnosis, best: ShownFinding | None, watched: bool) -> str:
    text = f"whyhang: {verdict_word(diagnosis).upper()}{after_verdict(diagnosis, watched)}"
    if best and diagnosis.verdict != "slow" and diagnosis.findings[0].cause != "unknown":
        text += f". {best.title} ({best.confidence})"
    return text + "."


def _add_warning(page: Page, warning: ShownFinding, label: str) -> None:
    page.add(f"{label}: {warning.title} ({warning.confidence}).", bold=True, colour="yellow")
    _add_best_finding(page, warning, is_slow=False)


def _add_best_finding(page: Page, finding: ShownFinding, is_slow: bool) -> None:
    page.add(finding.summary, bold=True)
    if finding.whereabouts:
        page.add(finding.whereabouts)
    for place in finding.places:
        # A job that is only slow has not gone wrong, and is not stuck.
        page.add_place(replace(place, title="At") if is_slow else place)
    page.skip()
    most_evidence = _MAX_EVIDENCE_IF_SLOW if is_slow else _MAX_EVIDENCE
    for line in finding.evidence[:most_evidence]:
        page.add(line, "  - ")
    page.skip()
    label = _TRY
    for step in _steps_to_show(finding):
        page.add(step, label)
        label = " " * len(_TRY)


def _steps_to_show(finding: ShownFinding) -> list[str]:
    """Return the first steps, and the one that names the hosts to avoid, which comes last."""
    rest = finding.next_steps[_MAX_STEPS:]
    return [*finding.next_steps[:_MAX_STEPS], *(step for step in rest if "--exclude=" in step)]


def _notes(diagnosis: Diagnosis) -> list[str]:
    """Return the notes, and one on the longest stall that the job got over."""
    notes = list(diagnosis.notes)
    recoveries = list(diagnosis.recoveries)
    if diagnosis.verdict != "healthy":
        recoveries = [recovery for recovery in recoveries if recovery.reported_as == "hung"]
    if recoveries:
        longest = max(recoveries, key=lambda recovery: recovery.quiet_for_s)
        notes.append(f"Earlier, the job went on after {duration(longest.quiet_for_s)} of quiet: {longest.summary}")
    return notes


def _gaps(diagnosis: Diagnosis) -> list[Gap]:
    if diagnosis.verdict == "healthy":
        return [gap for gap in diagnosis.gaps if gap.kind in _GAPS_OF_A_HEALTHY_JOB]
    return list(diagnosis.gaps)
