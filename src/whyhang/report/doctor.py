"""The results of `whyhang doctor`, for a terminal and as JSON."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from whyhang.model import Cause, Check, Diagnosis, Finding, Gap, Verdict
from whyhang.report.json_report import encode_report, report_fields
from whyhang.report.text import printable

_STYLES = {"problem": "bold red", "warning": "yellow", "unknown": "cyan", "ok": "green"}
_CAUSES: dict[str, Cause] = {"xid": "gpu_fault", "driver": "gpu_fault", "rendezvous": "rendezvous", "torch": "unknown"}
"""The cause that a failed check stands for, by its id, where that is not `transport`."""


def doctor_verdict(checks: Sequence[Check]) -> Verdict:
    """Return the verdict on a machine. It is called healthy only if every live trial worked the first time."""
    if _with_status(checks, "problem"):
        return "failed"
    trial_statuses = {check.status for check in checks if _is_a_trial(check)}
    return "healthy" if trial_statuses == {"ok"} else "unknown"


def print_checks(checks: Sequence[Check], console: Console) -> None:
    """Print the checks. What needs attention comes first."""
    console.print(Text(f"whyhang doctor: {_headline(checks)}.", "bold"))
    ordered = _trials_first(checks)
    for status in ("problem", "warning", "unknown"):
        for check in _with_status(ordered, status):
            console.print()
            _print_with_remedy(check, console)
    console.print()
    _print_passed(_with_status(ordered, "ok"), console)
    if skipped := _with_status(checks, "skipped"):
        console.print(Text(f"Not needed here: {', '.join(check.id for check in skipped)}.", "dim"))


def checks_as_json(checks: Sequence[Check]) -> bytes:
    """Return the report of the other commands, with each problem as a finding, and then every check."""
    problems = _trials_first(_with_status(checks, "problem"))
    gaps = [Gap(check.id, check.finding, check.remedy) for check in _with_status(checks, "unknown")]
    diagnosis = Diagnosis(doctor_verdict(checks), findings=tuple(map(_finding, problems)), gaps=tuple(gaps))
    return encode_report({**report_fields(diagnosis), "checks": checks})


def _is_a_trial(check: Check) -> bool:
    return check.id.startswith("trial_")


def _trials_first(checks: Sequence[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: not _is_a_trial(check))


def _with_status(checks: Sequence[Check], status: str) -> list[Check]:
    return [check for check in checks if check.status == status]


def _headline(checks: Sequence[Check]) -> str:
    verdict = doctor_verdict(checks)
    if verdict == "failed":
        text = _count(checks, "problem")
    elif verdict == "healthy":
        text = "collectives work"
    else:
        text = "cannot tell"
    if _with_status(checks, "warning"):
        text += f", {_count(checks, 'warning')}"
    return text


def _count(checks: Sequence[Check], status: str) -> str:
    number = len(_with_status(checks, status))
    return f"1 {status}" if number == 1 else f"{number} {status}s"


def _print_with_remedy(check: Check, console: Console) -> None:
    """Print a check that needs attention. Its remedy is never wrapped, so that it can be pasted."""
    console.print(Text.assemble((check.status, _STYLES[check.status]), f" {check.id}"))
    for line in printable(check.finding).splitlines():
        console.print(Text(f"  {line}"), soft_wrap=True)
    for line in printable(check.remedy).splitlines():
        console.print(Text(f"    {line}", "bold"), soft_wrap=True)


def _print_passed(checks: Sequence[Check], console: Console) -> None:
    width = max((len(check.id) for check in checks), default=0)
    for check in checks:
        name = f"  {check.id:{width}}  "
        indent = " " * len(f"ok{name}")
        finding = printable(check.finding).replace("\n", f"\n{indent}")
        console.print(Text.assemble(("ok", _STYLES["ok"]), name + finding), soft_wrap=True)


def _finding(check: Check) -> Finding:
    return Finding(
        cause=_CAUSES.get(check.id, "transport"),
        confidence="proven" if _is_a_trial(check) else "likely",
        summary=check.finding,
        next_steps=tuple(check.remedy.splitlines()),
    )
