"""The saved jobs, and their reports. `python tests/corpus/saved.py` writes the reports and docs/causes.md again.

A case is a folder with a job's evidence, its log where that says anything, and `answer.md`. That shows change,
not truth: the right answer is in `expected.csv`. `cases` is what `make corpus` recorded last. `format-1` was written
by the first release, and is never recorded again.
"""

import functools
import re
from pathlib import Path

import click
import pytest

from whyhang.cluster.loading import load_evidence
from whyhang.diagnosing import diagnose
from whyhang.model.storage import SUFFIX
from whyhang.report.terminal import render_terminal

HERE = Path(__file__).parent
LOG = Path("job.log")
CAUSES_PAGE = HERE.parent.parent / "docs" / "causes.md"
CASES = sorted({str(file.parent.relative_to(HERE)) for file in HERE.rglob(f"*{SUFFIX}")})
EXAMPLE = re.compile(r"<!-- (\S+) -->\n```text\n.*?```\n", re.S)


@functools.cache
def evidence_of(case):
    return load_evidence(sorted((HERE / case).glob(f"*{SUFFIX}")), lambda *_: None)


@functools.cache
def log_of(case):
    """Read the log by its bare name: a report quotes the path, and its lines must break alike in every checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(HERE / case)
        return load_evidence([LOG], lambda *_: None) if LOG.exists() else None


def sources_of(case):
    """Return a case's `evidence`, and its `log` if it has one."""
    if log_of(case):
        return {"evidence": evidence_of(case), "log": log_of(case)}
    return {"evidence": evidence_of(case)}


@functools.cache
def diagnoses_of(case):
    return {source: diagnose(evidence) for source, evidence in sources_of(case).items()}


def shown(diagnosis):
    return click.unstyle(render_terminal(diagnosis, width=116))


def answer_of(case):
    sections = []
    for source, diagnosis in diagnoses_of(case).items():
        findings = "".join(
            f"- {f.cause}, {f.confidence}: culprits {list(f.culprit_ranks)}, waiting {list(f.waiting_ranks)}\n"
            for f in diagnosis.findings
        )
        sections.append(f"## From its {source}: {diagnosis.verdict}\n\n{findings}\n```text\n{shown(diagnosis)}\n```\n")
    return "\n".join(sections)


def with_examples(page):
    """Each block under a comment that names a case holds that case's report, without its gaps."""

    def example(match):
        report = shown(diagnose(evidence_of(match[1]))).partition("\nNot seen:")[0]
        return f"<!-- {match[1]} -->\n```text\n{report}\n```\n"

    return EXAMPLE.sub(example, page)


if __name__ == "__main__":
    for name in CASES:
        (HERE / name / "answer.md").write_text(answer_of(name))
    CAUSES_PAGE.write_text(with_examples(CAUSES_PAGE.read_text()))
