"""Every fact that the analysis can state has words, and a job's text is never taken for a template."""

import ast
import re

import pytest
from harness import ROOT

from whyhang.knowledge.signs import SIGNS
from whyhang.model import Fact
from whyhang.wording.compose import WORDS
from whyhang.wording.templates import fill

TREES = {file: ast.parse(file.read_text()) for file in (ROOT / "src" / "whyhang").rglob("*.py")}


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
