"""Evidence to a diagnosis: the analysis, and then its words."""

from whyhang.analysis.diagnose import conclude
from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states import JobView
from whyhang.analysis.picture import roster
from whyhang.model import DescribedGroup, Diagnosis, Evidence
from whyhang.wording.compose import describe_group, in_words


def diagnose(evidence: Evidence) -> Diagnosis:
    return in_words(conclude(evidence))


def each_rank(evidence: Evidence) -> list[tuple[DescribedGroup, int | None]]:
    """What it is doing, and its step."""
    state_groups = roster(Graph(JobView(evidence)))
    return [
        (describe_group(state_group), process.step)
        for state_group in state_groups
        if (process := state_group.states[0].process)
    ]
