"""A variable's name is no fact about torch: renaming it changes no cause, culprit or remedy of a saved job."""

import re

import pytest
from corpus.saved import CASES, evidence_of
from msgspec.structs import replace

from whyhang.diagnosing import diagnose

each_case = pytest.mark.parametrize("case", CASES)
MISLEADING = ("stdin_lock", "global_step", "lora_rank", "epoch", "store", "key", "file_lock", "input", "sleep_s")
NO_VARIABLES = {"dist", "torch", "os", "time", "sys", "self", "not"}
HOLD_THE_RANK_OR_A_SETTING = {"rank", "local_rank", "args", "world_size"}


def renamed(evidence, new):
    """Every plain variable, in the source and as the name of a lock, gets a name that begins or ends with `new`."""
    assigned = r"\b([a-z_]+)(?=(?:, \w+)* (?:=|in) )|\b([a-z_]+)(?=\.\w+\()|(?<=with )([a-z_]+)(?=:)"
    texts = [block.text for snippet in evidence.snippets for block in (snippet, *snippet.blocks, *snippet.bypasses)]
    found = {name for text in texts for names in re.findall(assigned, text) for name in names if name}
    variables = sorted(found - NO_VARIABLES - HOLD_THE_RANK_OR_A_SETTING)
    pattern = re.compile(
        rf"(?<![\w.])(?<![(,] )(?<!\()({'|'.join(variables)})\b(?![(])|(?<=[( ])({'|'.join(variables)})\b(?![(=])"
    )

    def text(old):
        return pattern.sub(lambda match: f"v{variables.index(match[0])}_{new}", old) if variables else old

    def blocks(olds):
        return tuple(replace(block, text=text(block.text), head=None) for block in olds)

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
