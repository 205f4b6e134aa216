"""Who may decide what. The direction of imports is held by import-linter: see pyproject.toml."""

import ast
import re

import pytest
from harness import ROOT

from whyhang.knowledge.signs import SIGNS
from whyhang.model import Fact
from whyhang.wording.compose import WORDS
from whyhang.wording.templates import fill

SOURCE = ROOT / "src" / "whyhang"
TREES = {str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
OF_A_DIAGNOSIS = ("analysis/", "wording/", "knowledge/")


def files_with(is_wanted, within=OF_A_DIAGNOSIS):
    return {name for name, tree in TREES.items() if name.startswith(within) and any(map(is_wanted, ast.walk(tree)))}


def is_one_of(*words):
    return lambda node: isinstance(node, ast.Constant) and node.value in words


def texts(tree):
    documentation = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in documentation)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_only_blame_sets_culprits_and_confidence():
    def makes_a_finding(node):
        is_made = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding"
        return is_made or (isinstance(node, ast.keyword) and node.arg in ("culprit_ranks", "confidence"))

    # The doctor's problems are findings of a machine, with no rank.
    assert files_with(makes_a_finding, "") == {"analysis/blame.py", "report/doctor.py"}
    assert files_with(is_one_of("proven", "likely", "possible")) == {"analysis/blame.py"}


def test_only_the_verdict_says_that_a_job_is_hung_slow_or_failed():
    assert files_with(is_one_of("hung", "slow", "failed")) == {"analysis/verdict.py"}
    assert files_with(lambda node: isinstance(node, ast.keyword) and node.arg == "verdict", "") == {
        "report/contents.py"
    }


def test_only_the_states_ask_where_evidence_came_from():
    def reads_it(node):
        return isinstance(node, ast.Attribute) and node.attr == "source" and "evidence" in ast.unparse(node.value)

    assert {name.rpartition("/")[0] for name in files_with(reads_it)} == {"analysis/states"}


def test_the_analysis_has_no_sentence():
    sentence = re.compile(r"[A-Za-z]+ [a-z]+ [a-z]+|[a-z]\.$")
    found = (text for name, tree in TREES.items() if name.startswith("analysis/") for text in texts(tree))
    assert not list(filter(sentence.search, found))


def test_every_kind_of_fact_has_words():
    calls = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    firsts = [call.args[0] for call in calls if getattr(call.func, "id", "") in (Fact.__name__, "said")]
    choices = [
        choice
        for first in firsts
        for choice in ([first.body, first.orelse] if isinstance(first, ast.IfExp) else [first])
    ]
    kinds = {choice.value for choice in choices if isinstance(choice, ast.Constant)}
    kinds |= {kind for kind, meaning in SIGNS.items() if meaning.counts != "if_derived"}
    assert len(kinds) > 100
    assert not kinds - WORDS.keys()


@pytest.mark.parametrize("known", [True, False])
def test_every_template_is_well_formed(known):
    filled = (fill(template, lambda *_: "x" if known else None) for words in WORDS.values() for template in words)
    assert not [text for text in filled if re.search(r"[][{}]", text)]


def test_a_jobs_own_text_is_never_read_as_a_template():
    assert (
        fill("{Error}[, at {stack}].", lambda name, form: "a[{ranks}|b]" if name == "error" else None)
        == "A[{ranks}|b]."
    )


def test_bytes_become_text_in_one_place():
    def repairs(node):
        return isinstance(node, ast.keyword) and node.arg == "errors" and isinstance(node.value, ast.Constant)

    ours = tuple(name for name in TREES if not name.startswith(("probe/", "doctor/scripts/")))
    assert files_with(repairs, ours) == {"model/text.py"}
