"""The report for a terminal or a log: the answer first, and all of it on one screen."""

import textwrap
from collections.abc import Iterator

import click
from msgspec.structs import replace

from whyhang.model import Diagnosis
from whyhang.model.quantities import duration
from whyhang.report.contents import Account, Place, account_of, headline_of, verdict_word
from whyhang.report.text import printable

_COLOURS = {"healthy": "green", "slow": "yellow", "unknown": "yellow", "hung": "red", "failed": "red"}
_MAX_EVIDENCE, _MAX_STEPS, _MAX_LEADS, _MAX_GAPS, _MAX_NOTES = 6, 3, 2, 3, 4


def render_terminal(
    diagnosis: Diagnosis, closing: str = "", width: int | None = None, watched: bool = False, all_notes: bool = False
) -> str:
    """With colour codes. `watched` says that the stall began before we looked."""
    page = _Page(width)
    accounts = [account_of(finding) for finding in diagnosis.findings]
    best = accounts[0] if accounts else None
    page.add(_headline(diagnosis, best, watched), bold=True, fg=_COLOURS[diagnosis.verdict])
    if best:
        page.add(best.summary, bold=True)
        for place in best.places:
            page.add_place(replace(place, title="At") if diagnosis.verdict == "slow" else place)
        page.skip()
        for line in best.evidence[: 2 if diagnosis.verdict == "slow" else _MAX_EVIDENCE]:
            page.add(line, "  - ")
        page.skip()
        for number, step in enumerate(best.next_steps[:_MAX_STEPS]):
            page.add(step, "     " if number else "Try: ")
    for lead in accounts[1 : 1 + _MAX_LEADS * (diagnosis.verdict != "slow")]:
        page.add(lead.summary, f"Also ({lead.confidence}): ")
    for straggler in diagnosis.stragglers[: _MAX_LEADS if best else None]:
        page.add(straggler.summary, "While it advanced: " * bool(best), bold=not best)
    notes = [*diagnosis.notes, *_recoveries(diagnosis)]
    for note in notes if all_notes else notes[:_MAX_NOTES]:
        page.add(note, "Note: ")
    gaps = [gap for gap in diagnosis.gaps if diagnosis.verdict != "healthy" or gap.kind in ("pace", "cells")]
    for gap in gaps[:_MAX_GAPS]:
        page.add(f"{gap.what} ({gap.why}). {gap.remedy}", "Not seen: ", dim=True)
    page.lines += [printable(closing)] * bool(closing)  # Unwrapped, so that a path in it can be copied.
    return "\n".join(page.lines).rstrip()


def short_answer(diagnosis: Diagnosis) -> str:
    """Of one that has a finding: a few plain lines."""
    best = account_of(diagnosis.findings[0])
    places = (f"{place.title} {place.where}." for place in best.places)
    lines = [
        _headline(diagnosis, best, False),
        best.summary,
        *places,
        *(f"Try: {step}" for step in best.next_steps[:1]),
    ]
    return "".join(f"{printable(line)}\n" for line in lines)


def _headline(diagnosis: Diagnosis, best: Account | None, watched: bool) -> str:
    text = f"whyhang: {verdict_word(diagnosis).upper()}{headline_of(diagnosis, watched)}"
    if best and diagnosis.verdict != "slow" and diagnosis.findings[0].cause != "unknown":
        text += f". {best.title} ({best.confidence})"
    return text + "."


def _recoveries(diagnosis: Diagnosis) -> Iterator[str]:
    worth_telling = [r for r in diagnosis.recoveries if r.reported_as == "hung" or diagnosis.verdict == "healthy"]
    if worth_telling:
        longest = max(worth_telling, key=lambda recovery: recovery.quiet_for_s)
        yield f"Earlier, the job went on after {duration(longest.quiet_for_s)} of quiet: {longest.summary}"


class _Page:
    def __init__(self, width: int | None) -> None:
        self._width = width
        self.lines: list[str] = []

    def add(self, text: str, label: str = "", bold: bool = False, dim: bool = False, fg: str | None = None) -> None:
        text = printable(" ".join(text.split("\n"))).strip()
        indent = " " * min(len(label), 5)
        lines = [label + text]
        if self._width:
            options = {"break_long_words": False, "break_on_hyphens": False}
            lines = textwrap.wrap(text, self._width, initial_indent=label, subsequent_indent=indent, **options)  # type: ignore[arg-type]
        styled = bold or dim or fg
        self.lines += [click.style(line, fg, bold=bold or None, dim=dim or None) if styled else line for line in lines]

    def skip(self) -> None:
        if self.lines[-1]:
            self.lines.append("")

    def add_place(self, place: Place) -> None:
        if not self.lines[-1].startswith("  "):
            self.skip()
        self.add(f"{place.title} {place.where}", "  ")
        source = textwrap.dedent("\n".join(text.replace("\n", " ").expandtabs(4) for _, text in place.source))
        digits = max((len(str(number)) for number, _ in place.source), default=0)
        for (number, _), text in zip(place.source, source.split("\n"), strict=False):
            line = f"    {'>' if number == place.line else ' '} {number:>{digits}} | {printable(text)}"
            self.lines.append(line[: self._width])
