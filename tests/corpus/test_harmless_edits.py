"""What a user can change without changing what the job does changes no verdict, cause or culprit of any saved job."""

import ast
import functools
import itertools
import textwrap

import pytest
from corpus.saved import CASES, evidence_of
from msgspec.structs import replace

from whyhang.analysis.diagnose import conclude
from whyhang.collect.source import read_snippet
from whyhang.knowledge.errors import is_the_users
from whyhang.knowledge.programs import program_of

each_case = pytest.mark.parametrize("case", CASES)
ARGUMENTS = (
    ("--report_to", "wandb"),
    ("/data/wandb-core", "resource_tracker", "torch_shm_manager"),
    ("/tmp/ray/_private/workers/", "/tmp/ray/dashboard/", "torchrun", "srun"),
    ("--note", "from multiprocessing.forkserver import main"),
)
MESSAGES = (
    "the sample is not valid",
    "the tokenizer appears not to match sizes of the checkpoint",
    "Connection closed by peer: Timed out waiting 20000ms for the judge",
    "DataLoader worker (pid 7) is killed by signal: Killed",
    "CUDA error: uncorrectable ECC error. NCCL error: remote process exited",
    "expected to have finished reduction of the vocabulary",
)


def answer(evidence):
    conclusion = conclude(evidence)
    findings = [explanation.finding for explanation in conclusion.explanations[:1]]
    return conclusion.verdict, [(finding.cause, finding.culprit_ranks) for finding in findings]


def with_arguments(evidence, arguments):
    processes = (
        replace(p, command=(*p.command, *arguments)) if program_of(p.command) else p for p in evidence.processes
    )
    return replace(evidence, processes=tuple(processes), command=(*evidence.command, *arguments))


@each_case
def test_adding_a_librarys_name_to_the_arguments(case):
    evidence = evidence_of(case)
    assert [answer(with_arguments(evidence, more)) for more in ARGUMENTS] == [answer(evidence)] * len(ARGUMENTS)


def wrapped(head, path):
    """Return the text that is collected for a branch or a loop, once a formatter has wrapped its condition."""
    keyword, _, rest = head.strip().partition(" ")
    if keyword not in ("if", "elif", "while"):
        return head
    try:
        test = ast.parse(f"if {rest}\n    pass").body[0].test
    except SyntaxError:  # Its body is on the same line.
        return head
    parts = test.values if isinstance(test, ast.BoolOp) else [test]
    operator = "or" if isinstance(getattr(test, "op", None), ast.Or) else "and"
    condition = f"\n{operator} ".join(f"({ast.unparse(part)})" for part in parts)
    source = f"if 0:\n    pass\n{keyword} (\n{textwrap.indent(condition, '    ')}\n):\n    pass\n"
    path.write_text(source)
    return read_snippet(str(path), path.name, source.count("\n")).blocks[0].text


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """A function that wraps a condition. Most cases share their lines with others, so each is wrapped once."""
    folder = tmp_path_factory.mktemp("heads")
    numbers = itertools.count()
    return functools.cache(lambda old: wrapped(old, folder / f"head{next(numbers)}.py"))


@each_case
def test_wrapping_every_condition(case, text):
    evidence = evidence_of(case)

    def blocks(olds):
        return tuple(replace(block, text=text(block.text), head=None) for block in olds)

    def snippet(old):
        around = {name: blocks(getattr(old, name)) for name in ("blocks", "bypasses", "later_breaks")}
        return replace(old, text=text(old.text), **around)

    assert answer(replace(evidence, snippets=tuple(map(snippet, evidence.snippets)))) == answer(evidence)


def test_a_wrapped_condition_is_collected_whole(tmp_path):
    assert wrapped("if cfg.is_primary and step == 3:", tmp_path / "job.py") == "if cfg.is_primary and step == 3:"


def reworded(evidence, message):
    """Return the evidence with each error from a line of the job's own as a `raise` with that message."""

    def errors(process):
        raised = [replace(error, message=message, explicit=True) for error in process.errors]
        return tuple(new if is_the_users(new) else old for old, new in zip(process.errors, raised, strict=True))

    return replace(evidence, processes=tuple(replace(p, errors=errors(p)) for p in evidence.processes))


def test_rewording_a_users_own_raise():
    cases = [case for case in CASES if reworded(evidence_of(case), "") != evidence_of(case)]
    assert len(cases) >= 20
    answers = {case: {repr(answer(reworded(evidence_of(case), message))) for message in MESSAGES} for case in cases}
    assert {case: found for case, found in answers.items() if len(found) > 1} == {}
