"""With a rank, a stack, an event or a source line taken away, a saved job's finding gets no surer and no wronger."""

import pytest
from corpus.saved import CASES, diagnoses_of, sources_of
from msgspec.structs import replace

from whyhang.analysis.diagnose import conclude
from whyhang.model.diagnosis import CONFIDENCES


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


def sureness(findings):
    """Return 3 for a proven finding, down to 1 for a possible one, and 0 for none."""
    return max((len(CONFIDENCES) - CONFIDENCES.index(finding.confidence) for finding in findings), default=0)


def firmly_accused(findings):
    return {rank for finding in findings[:1] if finding.confidence != "possible" for rank in finding.culprit_ranks}


@pytest.mark.parametrize("case", CASES)
def test_less_evidence_never_raises_confidence_or_accuses_another_rank(case):
    for source, evidence in sources_of(case).items():
        whole = diagnoses_of(case)[source].findings
        if not whole:
            continue
        for what, less in with_one_thing_less(evidence):
            findings = [explanation.finding for explanation in conclude(less).explanations]
            assert sureness(findings) <= sureness(whole), f"without {what}"
            # A cycle in which no rank can be singled out names all of its members, so more may be named.
            still_seen = firmly_accused(whole) & {process.rank for process in less.processes}
            if whole[0].confidence == "proven" and firmly_accused(findings) and still_seen:
                assert firmly_accused(findings) & still_seen, f"without {what}"
