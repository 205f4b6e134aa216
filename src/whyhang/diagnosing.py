"""From evidence to a diagnosis: the analysis, and then its words."""

from whyhang.analysis import picture
from whyhang.analysis.diagnose import conclude
from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states import JobView
from whyhang.model import DescribedGroup, Diagnosis, Evidence
from whyhang.wording.compose import describe_group, in_words


def diagnose(evidence: Evidence) -> Diagnosis:
    """Return the verdict and the findings on a job, in words."""
    return in_words(conclude(evidence))


def each_rank(evidence: Evidence) -> list[tuple[DescribedGroup, int | None]]:
    """Return what each rank is doing, with its step."""
    rows = []
    for state_group in picture.of_each_rank(Graph(JobView(evidence))):
        process = state_group.states[0].process
        if process:
            rows.append((describe_group(state_group), process.step))
    return rows
