"""Every saved job gets its answer, and the rules of the analysis hold for all of them."""

import re
import typing

import pytest
from corpus.saved import CASES, CAUSES_PAGE, EXAMPLE, HERE, answer_of, evidence_of, log_of, with_examples
from harness import marked_lines
from jobs.catalogue import HANGS
from msgspec.structs import replace

from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.graph.links import RULES
from whyhang.analysis.live.states import JobView
from whyhang.cluster.merge import combine
from whyhang.diagnosing import diagnose
from whyhang.knowledge.syntax import tests_the_rank as holds_the_rank
from whyhang.model import Cause, Event, WaitKind
from whyhang.model.diagnosis import CONFIDENCES
from whyhang.model.storage import SUFFIX, encode, load
from whyhang.wording.waits import AWAITED, REMEDIES

each_case = pytest.mark.parametrize("case", CASES)
MISLEADING = ("stdin_lock", "global_step", "lora_rank", "epoch", "store", "key", "file_lock", "input", "sleep_s")


def first(evidence):
    return next(iter(diagnose(evidence).findings), None)


@each_case
def test_it_gets_its_saved_answer(case):
    """After a change that is meant, `make answers` writes them again: read the difference."""
    assert answer_of(case) == (HERE / case / "answer.md").read_text()


@pytest.mark.parametrize("hang", HANGS, ids=lambda hang: hang.name)
def test_the_saved_answer_of_a_hang_is_the_known_one(hang):
    for case in [case for case in CASES if case.endswith(f"named-{hang.name}")] or ["not recorded"]:
        diagnosis = diagnose(evidence_of(case))
        finding, marked = diagnosis.findings[0], marked_lines(hang.script)
        assert (diagnosis.verdict, finding.cause, list(finding.culprit_ranks)) == ("hung", hang.cause, hang.culprits)
        assert not marked or {at.line for at in (finding.went_wrong_at, finding.stuck_at) if at} & set(marked)


@pytest.mark.parametrize("case", [case for case in CASES if (HERE / case / "job.log").exists()])
def test_a_run_and_its_log_never_name_different_culprits(case):
    sources = evidence_of(case), log_of(case), combine(evidence_of(case), log_of(case))
    named = [set(finding.culprit_ranks) for finding in map(first, sources) if finding and finding.culprit_ranks]
    assert all(ranks <= named[0] for ranks in named)


@each_case
def test_a_next_step_never_suggests_what_was_just_done(case):
    just_done = {"run": "`whyhang run", "attach": "`whyhang attach`", "logs": "`whyhang explain`"}
    for evidence in filter(None, (evidence_of(case), log_of(case))):
        assert just_done[evidence.source] not in steps_for(evidence)
    if log := log_of(case):
        assert "`whyhang run" not in steps_for(replace(log, events=(*log.events, Event("whyhang_report", ""))))


def steps_for(evidence):
    diagnosis = diagnose(evidence)
    return " ".join([*(s for f in diagnosis.findings for s in f.next_steps), *(gap.remedy for gap in diagnosis.gaps)])


@each_case
def test_whatever_names_ranks_has_a_picture_of_them(case):
    for diagnosis in map(diagnose, filter(None, (evidence_of(case), log_of(case)))):
        for finding in diagnosis.findings[:1]:
            assert diagnosis.state_groups or not (finding.culprit_ranks or finding.waiting_ranks)


def with_one_thing_less(evidence):
    def without(things, thing):
        return tuple(other for other in things if other is not thing)

    def changed(process, **changes):
        return replace(
            evidence, processes=tuple(replace(p, **changes) if p is process else p for p in evidence.processes)
        )

    for process in evidence.processes:
        if process.rank is not None:
            yield f"rank {process.rank}", replace(evidence, processes=without(evidence.processes, process))
        if process.uses_gpu:
            yield f"the GPU of {process.label}", changed(process, uses_gpu=None)
        for thread in (thread for thread in process.threads if thread.stack):
            bare = tuple(replace(t, stack=()) if t is thread else t for t in process.threads)
            yield f"the stack of {thread.name} of {process.label}", changed(process, threads=bare)
    for event in evidence.events:
        yield event.text, replace(evidence, events=without(evidence.events, event))
    for snippet in evidence.snippets:
        yield f"line {snippet.line}", replace(evidence, snippets=without(evidence.snippets, snippet))


@each_case
def test_removing_a_rank_stack_event_or_source_line_never_raises_confidence(case):
    def sureness(evidence):
        return max((-CONFIDENCES.index(finding.confidence) for finding in diagnose(evidence).findings), default=-9)

    for evidence in filter(None, (evidence_of(case), log_of(case))):
        whole = sureness(evidence)
        assert whole == -9 or not [what for what, less in with_one_thing_less(evidence) if sureness(less) > whole]


def renamed(evidence, new):
    """Every plain variable, in the source and as the name of a lock, gets a name that begins or ends with `new`."""
    assigned = r"\b([a-z_]+)(?=(?:, \w+)* (?:=|in) )|\b([a-z_]+)(?=\.\w+\()|(?<=with )([a-z_]+)(?=:)"
    texts = [block.text for snippet in evidence.snippets for block in (snippet, *snippet.blocks, *snippet.bypasses)]
    found = {name for text in texts for names in re.findall(assigned, text) for name in names if name}
    modules = {"dist", "torch", "os", "time", "sys", "self", "args", "not", "world_size"}
    variables = sorted(name for name in found - modules if not holds_the_rank(name))
    pattern = re.compile(
        rf"(?<![\w.])(?<![(,] )(?<!\()({'|'.join(variables)})\b(?![(])|(?<=[( ])({'|'.join(variables)})\b(?![(=])"
    )

    def text(old):
        return pattern.sub(lambda match: f"v{variables.index(match[0])}_{new}", old) if variables else old

    def blocks(olds):
        return tuple(replace(block, text=text(block.text)) for block in olds)

    def thread(old):
        wants = old.wants and replace(old.wants, name=new)
        return replace(old, wants=wants, holds=tuple(replace(lock, name=new) for lock in old.holds))

    snippets = (
        replace(
            s,
            text=text(s.text),
            blocks=blocks(s.blocks),
            bypasses=blocks(s.bypasses),
            later_breaks=blocks(s.later_breaks),
        )
        for s in evidence.snippets
    )
    processes = (replace(p, threads=tuple(map(thread, p.threads))) for p in evidence.processes)
    return replace(evidence, snippets=tuple(snippets), processes=tuple(processes))


@each_case
def test_renaming_a_variable_changes_no_cause_culprit_or_remedy(case):
    def answer(evidence):
        findings = diagnose(evidence).findings
        return [(f.cause, f.culprit_ranks, [re.sub("`.*?`", "", step) for step in f.next_steps]) for f in findings]

    evidence = evidence_of(case)
    assert {name: answer(renamed(evidence, name)) for name in MISLEADING} == dict.fromkeys(MISLEADING, answer(evidence))


@pytest.fixture(scope="module")
def saved_waits():
    return {node.kind for case in CASES for node in Graph(JobView(evidence_of(case))).involved}


@pytest.mark.parametrize("kind", typing.get_args(WaitKind))
def test_each_kind_of_wait_has_an_edge_rule_wording_and_a_saved_case(kind, saved_waits):
    assert kind in RULES or kind == "collective"
    assert kind in AWAITED | REMEDIES or kind in ("collective", "unknown")
    assert kind in saved_waits


@pytest.mark.parametrize("file", sorted(HERE.glob(f"format-1/*/*{SUFFIX}")), ids=lambda file: file.parent.name)
def test_what_the_first_release_wrote_opens_whole(file):
    assert encode(load(file)) == file.read_bytes().rstrip()


def test_the_manual_shows_a_real_report_for_each_cause():
    page = CAUSES_PAGE.read_text()
    assert page == with_examples(page)
    assert [first(evidence_of(case)).cause for case in EXAMPLE.findall(page)] == list(typing.get_args(Cause))
