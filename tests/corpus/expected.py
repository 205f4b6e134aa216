"""The answer that each saved case must get, from `expected.csv`. No command writes that file.

A row has a case, the source that is diagnosed (`evidence` or `log`), and the verdict, cause, culprits and stragglers.
The rows are model-labelled, from each job and the test that ran it. Where a source cannot show the job's whole truth,
or whyhang does not get it out, `falls_short` says what the truth is.
"""

import csv
from pathlib import Path
from typing import NamedTuple


class Answer(NamedTuple):
    verdict: str
    cause: str
    culprits: tuple
    stragglers: tuple


def answer_in(diagnosis):
    stragglers = tuple(rank for straggler in diagnosis.stragglers for rank in straggler.ranks)
    if not diagnosis.findings:
        return Answer(diagnosis.verdict, "", (), stragglers)
    best = diagnosis.findings[0]
    return Answer(diagnosis.verdict, best.cause, best.culprit_ranks, stragglers)


def _ranks(text):
    return tuple(map(int, text.split()))


def _answer(row):
    return Answer(row["verdict"], row["cause"], _ranks(row["culprits"]), _ranks(row["stragglers"]))


_ROWS = list(csv.DictReader(Path(__file__).with_name("expected.csv").read_text().splitlines()))
EXPECTED = {(row["case"], row["source"]): _answer(row) for row in _ROWS}
FALLS_SHORT = {row["case"]: row["falls_short"] for row in _ROWS if row["source"] == "evidence"}
