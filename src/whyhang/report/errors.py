"""Each rank's errors as a text file of its own, since in the job's output they are mixed or missing."""

from whyhang.model import Error, Evidence
from whyhang.report.folding import describe_fate
from whyhang.report.text import printable


def error_files(evidence: Evidence) -> dict[str, str]:
    """Return each file's text, by its name."""
    files: dict[str, str] = {}
    for process in evidence.processes:
        owner = f"process-{process.pid}" if process.rank is None else f"rank-{process.rank}"
        name = f"{owner}.errors.txt"
        for error in sorted(process.errors, key=lambda error: error.time or 0):
            files[name] = files.get(name, "") + printable(_describe(error))
    return files


def _describe(error: Error) -> str:
    """Return a traceback as Python prints it, under a comment that says what became of the error."""
    facts = [describe_fate(error)]
    if error.thread:
        facts.append(f"in {error.thread}")
    if error.step:
        facts.append(f"after step {error.step}")
    if error.count > 1:
        facts.append(f"{error.count:,} times")

    lines = [f"# {', '.join(facts)}", "Traceback (most recent call last):"]
    for frame in reversed(error.stack):
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
    lines.append(f"{error.type}: {error.message}")
    return "\n".join(lines) + "\n\n"
