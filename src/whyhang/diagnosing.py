"""Evidence to a diagnosis: the analysis, and then its words."""

from whyhang.analysis.diagnose import conclude
from whyhang.analysis.graph import Graph
from whyhang.analysis.picture import roster
from whyhang.analysis.states import Scene
from whyhang.model import Diagnosis, Evidence, Party
from whyhang.wording.compose import in_words, party_of


def diagnose(evidence: Evidence) -> Diagnosis:
    return in_words(conclude(evidence))


def each_rank(evidence: Evidence) -> list[tuple[Party, int | None]]:
    """What it is doing, and its step."""
    crowds = roster(Graph(Scene(evidence)))
    return [(party_of(crowd), process.step) for crowd in crowds if (process := crowd.states[0].process)]
