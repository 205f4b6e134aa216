"""The post-mortem's order of precedence, and what `--debug` says of it."""

import logging

import pytest
from analysis.test_small_inputs import answer, ended, failed

from whyhang.diagnosing import diagnose
from whyhang.knowledge.events import catalog
from whyhang.knowledge.events.gpu import IOMMU_FAULT
from whyhang.knowledge.events.nccl import NCCL_SHM
from whyhang.knowledge.events.rendezvous import PORT_TAKEN, STORE_GONE
from whyhang.knowledge.events.torch import TIMEOUT
from whyhang.model import Event, Evidence

DECLARED = [row for row in catalog.FAILURE_EVENT_TYPES if row.counts != "if_derived"]


def log_of(*rows):
    return Evidence("logs", events=tuple(Event(row.name, "a line") for row in rows))


def causes(evidence):
    return [finding.cause for finding in diagnose(evidence).findings]


@pytest.mark.parametrize("row", DECLARED, ids=repr)
def test_a_row_that_declares_a_failure_signal_gives_a_finding(row, caplog):
    with caplog.at_level(logging.DEBUG, "whyhang.analysis"):
        assert causes(log_of(row))[0] == row.cause
    assert f"failure signal {row.name} takes precedence" in caplog.text


@pytest.mark.parametrize("rows", [(PORT_TAKEN, IOMMU_FAULT), (IOMMU_FAULT, PORT_TAKEN)], ids=repr)
def test_explanations_are_ordered_by_precedence_and_not_by_line(rows):
    assert causes(log_of(*rows)) == ["transport", "rendezvous"]


def test_a_symptom_is_reported_only_where_nothing_explains_it():
    assert causes(log_of(STORE_GONE)) == ["rank_died"]
    assert causes(log_of(STORE_GONE, PORT_TAKEN)) == ["rendezvous"]


def test_a_warning_that_follows_the_time_out_does_not_explain_it():
    assert causes(log_of(NCCL_SHM, TIMEOUT)) == ["transport"]
    assert causes(log_of(TIMEOUT, NCCL_SHM)) == ["unknown"]


def test_debug_names_the_rules_behind_the_verdict_the_signal_and_the_culprit(caplog):
    with caplog.at_level(logging.DEBUG, "whyhang.analysis"):
        diagnosis = diagnose(failed(ended(0, -15), ended(1, 1, "KeyError: 'label'")))
    assert answer(diagnosis) == ("failed", "rank_died", (1,))
    assert caplog.messages == [
        "verdict failed, by rule exited_with_an_error",
        "failure signal died takes precedence over: job_failed",
        "finding rank_died (likely): culprits (1,), by rule rank_failed",
    ]
