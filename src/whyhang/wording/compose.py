"""A conclusion, put into words."""

from collections.abc import Iterable

from msgspec.structs import replace

from whyhang.model import (
    Block,
    Conclusion,
    DescribedGroup,
    Diagnosis,
    Explanation,
    Fact,
    Finding,
    Frame,
    Job,
    StateGroup,
)
from whyhang.model.ranks import name_ranks
from whyhang.wording import (
    of_collectives,
    of_endings,
    of_gpu_waits,
    of_logs,
    of_machines,
    of_reasons,
    of_stragglers,
    of_threads,
)
from whyhang.wording.differences import between_ranks
from whyhang.wording.fields import cite, field
from whyhang.wording.nouns import who
from whyhang.wording.templates import fill
from whyhang.wording.waits import label

WORDS = of_collectives.WORDS | of_threads.WORDS | of_endings.WORDS | of_machines.WORDS | of_logs.WORDS
WORDS |= of_reasons.WORDS | of_gpu_waits.WORDS
_MAX_CITED = 3
_ORIGINS = {"transport": "the network", "gpu_fault": "a GPU"}


def in_words(conclusion: Conclusion) -> Diagnosis:
    evidence, healthy = conclusion.job.evidence, conclusion.verdict == "healthy"
    notes = [_fill(WORDS[note.kind].says, note, conclusion) for note in conclusion.notes]
    gaps = () if healthy and evidence.ending and evidence.ending.status == 0 else evidence.gaps
    if healthy and conclusion.comparison.lacks:
        gaps += (of_stragglers.gap_for(conclusion.comparison.lacks, evidence.paces),)
    findings = tuple(_finding(explanation, conclusion) for explanation in conclusion.explanations)
    state_groups = (
        _origin(c, findings[0]) if c.states[0].kind == "origin" else describe_group(c) for c in conclusion.state_groups
    )
    return Diagnosis(
        conclusion.verdict,
        findings,
        gaps,
        conclusion.step,
        conclusion.quiet_for_s,
        conclusion.idle_for_s,
        evidence.recoveries,
        tuple(state_groups),
        (*notes, *(() if healthy else between_ranks(evidence))),
        tuple(map(of_stragglers.in_words, conclusion.comparison.stragglers)),
    )


def _fill(template: str, fact: Fact, conclusion: Conclusion) -> str:
    def value(name: str, form: str) -> str | None:
        parts = (_fill(WORDS[part.kind].says, part, conclusion) for part in fact.parts)
        return (form or "; ").join(parts) if name == "parts" else field(fact, conclusion, name, form)

    return fill(template, value)


def _evidence(fact: Fact, conclusion: Conclusion) -> list[str]:
    """A fact whose own words quote its line cites none."""
    if fact.kind == "evidence_of":
        return [line for part in fact.parts for line in _evidence(part, conclusion)]
    words = WORDS[fact.kind]
    lines = [*map(cite, fact.events), *map(cite, fact.quotes)]
    cited = [] if "{line" in words.shows else list(dict.fromkeys(lines))[:_MAX_CITED]
    return [*cited, _fill(words.shows, fact, conclusion)]


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line for text in texts for line in text.split("\n") if line))


def _finding(explanation: Explanation, conclusion: Conclusion) -> Finding:
    finding, facts, branch = explanation
    summary = " ".join(filter(None, (_fill(WORDS[fact.kind].says, fact, conclusion) for fact in facts)))
    evidence = _distinct(line for fact in facts for line in _evidence(fact, conclusion))
    steps = _distinct(_fill(WORDS[fact.kind].tries, fact, conclusion) for fact in facts)
    source = _excerpt(conclusion.job, finding.went_wrong_at or finding.stuck_at, branch)
    return replace(finding, summary=summary, evidence=evidence, next_steps=steps, source=source)


def _excerpt(job: Job, frame: Frame | None, branch: Block | None) -> tuple[tuple[int, str], ...]:
    """A line, under the statement that leads to it."""
    snippet = job.source(frame)
    lines = {block.line: block.text for block in ([branch] if branch else snippet.blocks[:1])}
    return tuple(sorted({**lines, snippet.line: snippet.text}.items())) if snippet.text else ()


def _origin(state_group: StateGroup, finding: Finding) -> DescribedGroup:
    ranks = finding.culprit_ranks
    name = name_ranks(ranks) if ranks else _ORIGINS.get(finding.cause, "no rank that can be named")
    return DescribedGroup(name, finding.summary, ranks, state_group.at, True)


def describe_group(state_group: StateGroup) -> DescribedGroup:
    first, more = state_group.states[0], len(state_group.states) - 1
    name, ranks = who(first) + f" and {more} more" * bool(more), tuple[int, ...]()
    if first.rank is not None and who(first) == name_ranks([first.rank]):
        ranks = tuple(sorted({state.rank for state in state_group.states if state.rank is not None}))
        name = name_ranks(ranks)
    return DescribedGroup(name, label(first), ranks, state_group.at, state_group.is_root_cause, state_group.waits_for)
