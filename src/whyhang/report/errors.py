"""Each rank's errors as a text file of its own, since in the job's output they are mixed or missing."""

from whyhang.model import Error, Evidence
from whyhang.report.folding import FATES
from whyhang.report.text import printable


def error_files(evidence: Evidence) -> dict[str, str]:
    """By file name."""
    files: dict[str, str] = {}
    for process in evidence.processes:
        name = f"process-{process.pid}" if process.rank is None else f"rank-{process.rank}"
        for error in sorted(process.errors, key=lambda error: error.time or 0):
            files[f"{name}.errors.txt"] = files.get(f"{name}.errors.txt", "") + printable(_describe(error))
    return files


def _describe(error: Error) -> str:
    facts = [FATES[error.fate] + (f" at {error.caught_at.place}" if error.caught_at and error.fate == "caught" else "")]
    facts += [f"in {error.thread}"] * bool(error.thread) + [f"after step {error.step}"] * bool(error.step)
    facts += [f"{error.count:,} times"] * (error.count > 1)
    frames = "".join(f'  File "{f.file}", line {f.line}, in {f.function}\n' for f in reversed(error.stack))
    return f"# {', '.join(facts)}\nTraceback (most recent call last):\n{frames}{error.type}: {error.message}\n\n"
