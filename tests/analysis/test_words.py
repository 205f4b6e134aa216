"""Every fact that the analysis can state has words, and every template names only what exists."""

import ast
import dataclasses
import subprocess
import sys
import types
import typing

import jinja2
import pytest
from harness import ROOT
from jinja2 import nodes

from whyhang.cluster.loading import load_evidence
from whyhang.diagnosing import diagnose
from whyhang.knowledge import faults, reasons
from whyhang.knowledge.events import catalog
from whyhang.model import Diagnosis, Error, Fact, Finding
from whyhang.report.terminal import short_answer
from whyhang.wording.catalogue import WORDS
from whyhang.wording.context import FactContext
from whyhang.wording.templates import environment, render
from whyhang.wording.values import EVENT_FIELDS, CallValue, EventValues

SOURCE = ROOT / "src" / "whyhang"
FATES = typing.get_args(typing.get_type_hints(Error)["fate"])
COMPUTED_KINDS = {
    "worker_died",
    "worker_timeout",
    *(f"error_{fate}" for fate in FATES),
    *(f"also_{fate}" for fate in (*FATES, "gave_up")),
}
"""The kinds of fact whose names the analysis may put together from parts."""


def syntax_nodes(*packages):
    for package in packages:
        for file in (SOURCE / package).rglob("*.py"):
            yield from ast.walk(ast.parse(file.read_text()))


def constants_of(expression, function):
    """Return the strings that an expression may be, as far as the assignments in its function show."""
    if isinstance(expression, ast.Constant):
        return {expression.value} if isinstance(expression.value, str) else set()
    if isinstance(expression, ast.IfExp):
        return constants_of(expression.body, function) | constants_of(expression.orelse, function)
    constants = set()
    if isinstance(expression, ast.Name) and function:
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == expression.id:
                constants |= constants_of(node.value, None)
    return constants


def test_every_kind_of_fact_has_words():
    kinds = set(COMPUTED_KINDS)
    functions = [node for node in syntax_nodes("analysis") if isinstance(node, ast.FunctionDef)]
    for function in functions:
        for node in ast.walk(function):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == Fact.__name__:
                for kind in node.args[:1] + [keyword.value for keyword in node.keywords if keyword.arg == "kind"]:
                    kinds |= constants_of(kind, function)
    assert len(kinds) > 100
    assert not kinds - WORDS.keys()


def test_no_words_are_left_without_a_fact():
    """This also finds a kind that was renamed or mistyped where the test above cannot follow it."""
    strings = {node.value for node in syntax_nodes("analysis") if isinstance(node, ast.Constant)}
    of_rows = catalog.WORDS.keys() | faults.WORDS.keys() | reasons.WORDS.keys()
    unused = WORDS.keys() - of_rows - strings - COMPUTED_KINDS
    assert not unused


def has_attribute(variable, attribute):
    owner = typing.get_type_hints(getattr(FactContext, variable).fget)["return"]
    if owner is EventValues:
        return attribute in EVENT_FIELDS
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    return hasattr(owner, attribute) or attribute in fields


def unknown_names(template):
    """Return the variables, attributes and filters that do not exist, in whichever branch they stand."""
    tree = environment().parse(template)
    unknown = set()
    for name in tree.find_all(nodes.Name):
        if not isinstance(getattr(FactContext, name.name, None), property):
            unknown.add(name.name)
    for access in tree.find_all(nodes.Getattr):
        variable = access.node.name
        if variable in unknown or not has_attribute(variable, access.attr):
            unknown.add(f"{variable}.{access.attr}")
    for used in tree.find_all(nodes.Filter):
        if used.name not in environment().filters:
            unknown.add(used.name)
    return unknown


def test_the_words_of_every_fact_name_only_what_exists():
    for kind, words in WORDS.items():
        for template in (words.summary, words.evidence, *words.next_steps):
            assert not unknown_names(template), kind


def test_every_template_in_a_table_names_only_what_exists():
    """This finds the templates that are in no `Words` too. What a wait is for may name its `target`."""
    everything = list(syntax_nodes("knowledge", "wording"))
    docstrings = {node.value for node in everything if isinstance(node, ast.Expr)}
    texts = [node.value for node in everything if isinstance(node, ast.Constant) and node not in docstrings]
    templates = [text for text in texts if isinstance(text, str) and ("{{" in text or "{%" in text)]
    assert len(templates) > 200
    for template in templates:
        assert unknown_names(template) <= {"target"}, template


@pytest.mark.parametrize(
    ("template", "unknown"),
    [
        ("{% if ranks %}{{ rnaks }}{% endif %}", "rnaks"),
        ("{% if call %}{{ call.opp }}{% endif %}", "call.opp"),
        ("{% if event.seq %}{{ event.sqe }}{% endif %}", "event.sqe"),
        ("{% if call %}{{ call | capital }}{% endif %}", "capital"),
    ],
)
def test_a_mistyped_name_is_found(template, unknown):
    assert unknown_names(template) == {unknown}


def test_what_a_fact_lacks_renders_as_nothing():
    context = types.SimpleNamespace(call=CallValue(None, None, None), number=None)
    assert render("<{{ call }}{{ call.op | with_article | capfirst }}{{ number }}>", context) == "<>"
    assert render('{{ call.op or "a collective" }}', context) == "a collective"


def test_a_name_that_does_not_exist_raises():
    context = types.SimpleNamespace(call=CallValue(None, None, None), event=EventValues([]))
    with pytest.raises(AttributeError):
        render("{{ cal }}", context)
    with pytest.raises(jinja2.UndefinedError):
        render("{{ call.opp }}", context)
    with pytest.raises(jinja2.UndefinedError):
        render("{{ event.sqe }}", context)


def test_a_jobs_own_text_is_never_read_as_a_template():
    context = types.SimpleNamespace(error="a {{ ranks }} {% if %} <b>")
    assert render("{{ error | capfirst }}.", context) == "A {{ ranks }} {% if %} <b>."


@pytest.mark.parametrize(
    ("label", "title", "opening"),
    [("", "Process died", "A process died of KeyError"), ("[rank1]: ", "Rank died", "Rank 1 died of KeyError")],
)
def test_only_a_job_with_ranks_is_told_of_a_rank(tmp_path, label, title, opening):
    lines = ["Traceback (most recent call last):", '  File "/job/train.py", line 3, in <module>', "KeyError: 'label'"]
    log = tmp_path / "job.log"
    log.write_text("".join(f"{label}{line}\n" for line in lines))
    headline, summary = short_answer(diagnose(load_evidence([log], lambda *_: None))).splitlines()[:2]
    assert title in headline
    assert summary.startswith(opening)


def test_a_job_with_ranks_keeps_its_title_where_none_is_blamed():
    diagnosis = Diagnosis("failed", (Finding("rank_died", "likely", "Every rank died."),))
    assert "Rank died" in short_answer(diagnosis)


def test_a_healthy_job_does_not_load_jinja():
    program = """
import sys
from whyhang.diagnosing import diagnose
from whyhang.model import Ending, Evidence
assert diagnose(Evidence(source="run", ending=Ending(status=0))).verdict == "healthy"
assert "jinja2" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
