"""Every saved job gets its expected answer, in a report that is fit to read."""

import re
import typing

import pytest
from corpus.expected import EXPECTED, FALLS_SHORT, answer_in
from corpus.saved import (
    CASES,
    CAUSES_PAGE,
    EXAMPLE,
    HERE,
    answer_of,
    diagnoses_of,
    evidence_of,
    log_of,
    sources_of,
    with_examples,
)
from harness import marked_lines
from jobs.catalogue import HANGS
from msgspec.structs import replace

from whyhang.cluster.merge import combine
from whyhang.diagnosing import diagnose
from whyhang.model import Cause, Event
from whyhang.model.storage import SUFFIX, encode, load

each_case = pytest.mark.parametrize("case", CASES)


@each_case
def test_it_gets_its_expected_answer(case):
    for source, diagnosis in diagnoses_of(case).items():
        assert answer_in(diagnosis) == EXPECTED.get((case, source), "a row in expected.csv"), source


def test_each_expected_answer_has_its_case():
    assert {(case, source) for case in CASES for source in sources_of(case)} >= EXPECTED.keys()


@each_case
def test_its_report_is_the_saved_one(case):
    """After a change of words that is meant, `make answers` writes the reports again: read the difference."""
    assert answer_of(case) == (HERE / case / "answer.md").read_text()


@pytest.mark.parametrize("hang", HANGS, ids=lambda hang: hang.name)
def test_the_saved_answer_of_a_hang_is_the_known_one(hang):
    for case in [case for case in CASES if case.endswith(f"named-{hang.name}")] or ["not recorded"]:
        diagnosis = diagnoses_of(case)["evidence"]
        finding = diagnosis.findings[0]
        marked = marked_lines(hang.script)
        assert (diagnosis.verdict, finding.cause, list(finding.culprit_ranks)) == ("hung", hang.cause, hang.culprits)
        assert not marked or {at.line for at in (finding.went_wrong_at, finding.stuck_at) if at} & set(marked)


@pytest.mark.parametrize("case", [case for case, source in EXPECTED if source == "log" and not FALLS_SHORT[case]])
def test_adding_its_log_to_a_run_keeps_the_answer(case):
    expected = EXPECTED[case, "evidence"]
    both = answer_in(diagnose(combine(evidence_of(case), log_of(case))))
    assert (both.verdict, both.culprits) == (expected.verdict, expected.culprits)


def test_a_log_accuses_only_ranks_that_its_run_does():
    accusing = [case for (case, source), answer in EXPECTED.items() if source == "log" and answer.culprits]
    assert len(accusing) >= 20
    for case in accusing:
        assert set(EXPECTED[case, "log"].culprits) <= set(EXPECTED[case, "evidence"].culprits), case


def advice_in(diagnosis):
    steps = [step for finding in diagnosis.findings for step in finding.next_steps]
    return " ".join([*steps, *(gap.remedy for gap in diagnosis.gaps)])


@each_case
def test_a_next_step_never_suggests_what_was_just_done(case):
    just_done = {"run": "`whyhang run", "attach": "`whyhang attach`", "logs": "`whyhang explain`"}
    for source, evidence in sources_of(case).items():
        assert just_done[evidence.source] not in advice_in(diagnoses_of(case)[source])
    if log := log_of(case):
        with_our_report = replace(log, events=(*log.events, Event("whyhang_report", "")))
        assert "`whyhang run" not in advice_in(diagnose(with_our_report))


def test_whatever_names_ranks_has_a_picture_of_them():
    for case in CASES:
        for diagnosis in diagnoses_of(case).values():
            names_ranks = any(best.culprit_ranks or best.waiting_ranks for best in diagnosis.findings[:1])
            assert diagnosis.state_groups or not names_ranks, case


@pytest.mark.parametrize("file", sorted(HERE.glob(f"format-1/*/*{SUFFIX}")), ids=lambda file: file.parent.name)
def test_what_the_first_release_wrote_opens_whole(file):
    assert encode(load(file)) == file.read_bytes().rstrip()


def test_the_manual_shows_a_real_report_for_each_cause():
    page = CAUSES_PAGE.read_text()
    assert page == with_examples(page)
    assert [EXPECTED[case, "evidence"].cause for case in EXAMPLE.findall(page)] == list(typing.get_args(Cause))


def test_the_manuals_reports_show_no_scaffolding_of_tests():
    assert not re.findall(r"HEALTHY|# <-|common\.py|\bon node\b", CAUSES_PAGE.read_text())
