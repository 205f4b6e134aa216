"""Who may decide what. The direction of imports is held by import-linter: see pyproject.toml."""

import ast
import re

from harness import ROOT

SOURCE = ROOT / "src" / "whyhang"
TREES = {str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
OF_A_DIAGNOSIS = ("analysis/", "wording/", "knowledge/")


def files_with(is_wanted, within=OF_A_DIAGNOSIS):
    return {name for name, tree in TREES.items() if name.startswith(within) and any(map(is_wanted, ast.walk(tree)))}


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


def test_the_analysis_has_no_sentence():
    sentence = re.compile(r"[A-Za-z]+ [a-z]+ [a-z]+|[a-z]\.$")
    found = (text for name, tree in TREES.items() if name.startswith("analysis/") for text in texts(tree))
    assert not list(filter(sentence.search, found))


def test_bytes_become_text_in_one_place():
    def repairs(node):
        return isinstance(node, ast.keyword) and node.arg == "errors" and isinstance(node.value, ast.Constant)

    ours = tuple(name for name in TREES if not name.startswith(("probe/", "doctor/scripts/")))
    assert files_with(repairs, ours) == {"model/text.py"}
