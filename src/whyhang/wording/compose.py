"""A conclusion, put into words."""

from collections.abc import Iterable

from msgspec.structs import replace

from whyhang.knowledge.devices import NO_DRIVER
from whyhang.knowledge.packages import library_place
from whyhang.model import (
    Block,
    Conclusion,
    DescribedGroup,
    Diagnosis,
    Evidence,
    Explanation,
    Fact,
    Finding,
    Frame,
    Gap,
    Job,
    StateGroup,
)
from whyhang.model.ranks import name_ranks
from whyhang.wording.catalogue import WORDS
from whyhang.wording.context import FactContext
from whyhang.wording.differences import between_ranks
from whyhang.wording.guessed_branches import gaps_for_a_guess
from whyhang.wording.nouns import has_ranks, name_state
from whyhang.wording.stragglers import describe_straggler, gap_for
from whyhang.wording.templates import render, variables_of
from whyhang.wording.unrecognised_engines import gaps_for_engines
from whyhang.wording.values import cite
from whyhang.wording.waits import label

_MAX_CITED_LINES = 3
"""Log lines shown for one fact. In a large job, every rank may print its own."""
_ORIGINS = {"transport": "the network", "gpu_fault": "a GPU"}
"""What a picture calls the origin of a failure that no rank is blamed for, by cause."""


def in_words(conclusion: Conclusion) -> Diagnosis:
    evidence = conclusion.job.evidence
    findings = tuple(_finding(explanation, conclusion) for explanation in conclusion.explanations)

    # A log can name ranks that wrote none of its lines.
    names_a_rank = any(finding.culprit_ranks or finding.waiting_ranks for finding in findings)

    notes = [_summary(note, conclusion) for note in conclusion.notes]
    if conclusion.verdict != "healthy":
        notes.extend(between_ranks(evidence))

    state_groups = []
    for state_group in conclusion.state_groups:
        if state_group.is_origin:
            state_groups.append(_describe_origin(state_group, findings[0], evidence))
        else:
            state_groups.append(describe_group(state_group))

    return Diagnosis(
        verdict=conclusion.verdict,
        findings=findings,
        gaps=_gaps(conclusion),
        step=conclusion.step,
        quiet_for_s=conclusion.quiet_for_s,
        idle_for_s=conclusion.idle_for_s,
        recoveries=evidence.recoveries,
        state_groups=tuple(state_groups),
        notes=tuple(notes),
        stragglers=tuple(describe_straggler(straggler) for straggler in conclusion.comparison.stragglers),
        has_ranks=has_ranks(evidence) or names_a_rank,
        spans_hosts=_spans_hosts(evidence),
        warnings=tuple(_finding(warning, conclusion) for warning in conclusion.warnings),
    )


def _spans_hosts(evidence: Evidence) -> bool:
    hosts = {process.host for process in evidence.processes} | {event.host for event in evidence.events}
    return len(hosts - {None}) > 1 or (evidence.node_count or 1) > 1


def _gaps(conclusion: Conclusion) -> tuple[Gap, ...]:
    """Return what could not be seen. For a job that ended well, only stragglers and wrong pairs matter."""
    evidence = conclusion.job.evidence
    gaps = evidence.gaps
    if not any(process.uses_gpu for process in evidence.processes):
        gaps = tuple(gap for gap in gaps if gap != NO_DRIVER)
    if conclusion.verdict != "healthy":
        return gaps_for_engines(conclusion.job) + gaps + gaps_for_a_guess(conclusion)

    if evidence.ending is not None and evidence.ending.status == 0:
        gaps = tuple(gap for gap in gaps if gap.kind == "pairing")
    if conclusion.comparison.lacks:
        gaps += (gap_for(conclusion.comparison.lacks, evidence.paces),)
    return gaps


def _finding(explanation: Explanation, conclusion: Conclusion) -> Finding:
    sentences = []
    evidence = []
    next_steps = []
    for fact in explanation.facts:
        if sentence := _summary(fact, conclusion):
            sentences.append(sentence)
        evidence.extend(_evidence(fact, conclusion))
        next_steps.extend(_next_steps(fact, conclusion))

    finding = explanation.finding
    hosts = {culprit.host for culprit in finding.culprits}
    return replace(
        finding,
        summary=" ".join(sentences),
        evidence=_distinct_lines(evidence),
        next_steps=_distinct_lines(next_steps),
        source=_excerpt(conclusion.job, finding.went_wrong_at or finding.stuck_at, explanation.branch),
        in_library=library_place(conclusion.job, explanation.in_library, hosts),
    )


def _summary(fact: Fact, conclusion: Conclusion) -> str:
    return render(WORDS[fact.kind].summary, FactContext(fact, conclusion))


def _evidence(fact: Fact, conclusion: Conclusion) -> list[str]:
    """Return the log lines that a fact rests on, unless its own sentence quotes one, and then that sentence."""
    if fact.kind == "evidence_of":
        return [line for part in fact.parts for line in _evidence(part, conclusion)]

    template = WORDS[fact.kind].evidence
    sentence = render(template, FactContext(fact, conclusion))
    if "line" in variables_of(template):
        return [sentence]
    cited = [cite(event) for event in fact.events] + [cite(quote) for quote in fact.quotes]
    distinct = list(dict.fromkeys(cited))
    return [*distinct[:_MAX_CITED_LINES], sentence]


def _next_steps(fact: Fact, conclusion: Conclusion) -> list[str]:
    if not fact.advises:
        return []
    if fact.kind == "next_steps_of":
        return [step for part in fact.parts for step in _next_steps(part, conclusion)]
    context = FactContext(fact, conclusion)
    return [render(template, context) for template in WORDS[fact.kind].next_steps]


def _distinct_lines(texts: Iterable[str]) -> tuple[str, ...]:
    """Return each line of the texts once, in order, without the empty ones."""
    lines = [line for text in texts for line in text.split("\n") if line]
    return tuple(dict.fromkeys(lines))


def _excerpt(job: Job, frame: Frame | None, branch: Block | None) -> tuple[tuple[int, str], ...]:
    """Return a frame's numbered source line, under the statement that leads to it."""
    snippet = job.source(frame)
    if not snippet.text:
        return ()
    if branch is None and snippet.blocks:
        branch = snippet.blocks[0]

    lines = {}
    if branch is not None:
        lines[branch.line] = branch.text
    lines[snippet.line] = snippet.text
    return tuple(sorted(lines.items()))


def _describe_origin(state_group: StateGroup, finding: Finding, evidence: Evidence) -> DescribedGroup:
    """Describe the box in a failed job's picture that stands for whatever failed first."""
    ranks = finding.culprit_ranks
    if ranks:
        name = name_ranks(ranks)
    elif finding.cause in _ORIGINS:
        name = _ORIGINS[finding.cause]
    elif has_ranks(evidence):
        name = "no rank that can be named"
    else:
        name = "no process that can be named"
    return DescribedGroup(label=name, doing=finding.summary, ranks=ranks, at=state_group.at, is_root_cause=True)


def describe_group(state_group: StateGroup) -> DescribedGroup:
    """Describe one box of a picture: by its ranks if it holds whole ranks, or else by its first member."""
    states = state_group.states
    first = states[0]
    name = name_state(first)
    ranks: tuple[int, ...] = ()
    if first.rank is not None and name == name_ranks([first.rank]):
        ranks = tuple(sorted({state.rank for state in states if state.rank is not None}))
        name = name_ranks(ranks)
    elif len(states) > 1:
        name += f" and {len(states) - 1} more"
    return DescribedGroup(
        label=name,
        doing=label(first),
        ranks=ranks,
        at=state_group.at,
        is_root_cause=state_group.is_root_cause,
        waits_for=state_group.waits_for,
    )
