"""The results of `whyhang doctor`, for a terminal and as JSON."""

from collections.abc import Sequence

import msgspec
from rich.console import Console
from rich.text import Text

from whyhang.model import Cause, Check, Confidence, Finding, Gap, Verdict
from whyhang.report.json_report import finding_as_json
from whyhang.report.text import printable

_STYLES = {"problem": "bold red", "warning": "yellow", "unknown": "cyan", "ok": "green"}
_CAUSES: dict[str, Cause] = {"xid": "gpu_fault", "driver": "gpu_fault", "rendezvous": "rendezvous", "torch": "unknown"}


def doctor_verdict(checks: Sequence[Check]) -> Verdict:
    """A machine is called healthy only if every live trial worked the first time."""
    if any(check.status == "problem" for check in checks):
        return "failed"
    trials = [check.status for check in checks if check.id.startswith("trial_")]
    return "healthy" if set(trials) == {"ok"} else "unknown"


def _headline(checks: Sequence[Check]) -> str:
    def count(status: str) -> str:
        number = sum(check.status == status for check in checks)
        return f"{number} {status}{'s' * (number > 1)}" if number else ""

    opening = {"failed": count("problem"), "healthy": "collectives work", "unknown": "cannot tell"}
    return ", ".join(filter(None, [opening[doctor_verdict(checks)], count("warning")]))


def print_checks(checks: Sequence[Check], console: Console) -> None:
    """What needs attention comes first, and its remedies are never wrapped, so that they can be pasted."""
    console.print(Text(f"whyhang doctor: {_headline(checks)}.", "bold"))
    trials_first = sorted(checks, key=lambda check: not check.id.startswith("trial_"))
    for status in ("problem", "warning", "unknown"):
        for check in (check for check in trials_first if check.status == status):
            console.print()
            console.print(Text.assemble((status, _STYLES[status]), f" {check.id}"))
            for line in printable(check.finding).splitlines():
                console.print(Text(f"  {line}"), soft_wrap=True)
            for line in printable(check.remedy).splitlines():
                console.print(Text(f"    {line}", "bold"), soft_wrap=True)
    console.print()
    passed = [check for check in trials_first if check.status == "ok"]
    width = max((len(check.id) for check in passed), default=0)
    for check in passed:
        finding = printable(check.finding).replace("\n", "\n" + " " * (width + 6))
        console.print(Text.assemble(("ok", _STYLES["ok"]), f"  {check.id:{width}}  {finding}"), soft_wrap=True)
    if skipped := [check.id for check in checks if check.status == "skipped"]:
        console.print(Text(f"Not needed here: {', '.join(skipped)}.", "dim"))


def _finding(check: Check) -> Finding:
    confidence: Confidence = "proven" if check.id.startswith("trial_") else "likely"
    steps = tuple(check.remedy.splitlines())
    return Finding(_CAUSES.get(check.id, "transport"), confidence, check.finding, next_steps=steps)


def checks_as_json(checks: Sequence[Check]) -> bytes:
    """The report of the other commands, with each problem as a finding, and then every check."""
    problems = sorted((c for c in checks if c.status == "problem"), key=lambda c: not c.id.startswith("trial_"))
    findings = [finding_as_json(_finding(check)) for check in problems]
    gaps = [Gap(check.id, check.finding, check.remedy) for check in checks if check.status == "unknown"]
    report = {"format": 1, "verdict": doctor_verdict(checks), "findings": findings, "gaps": gaps, "checks": checks}
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"
