"""A job at one moment, with its verdict."""

from typing import NamedTuple

from whyhang.cluster.view import ClusterView
from whyhang.model import Diagnosis, Evidence


class Assessment(NamedTuple):
    evidence: Evidence
    """Of every node that was heard from."""
    diagnosis: Diagnosis
    own: Evidence
    view: ClusterView = ClusterView()

    @property
    def saved(self) -> Evidence:
        """Each node saves its own part, and also the others' if those will be nowhere else on its disk."""
        return self.evidence if self.view.by_store else self.view.own(self.own)

    @property
    def has_met_the_others(self) -> bool:
        unheard = any(gap.kind == "unheard" for gap in self.evidence.gaps)
        return self.view.answer is not None or (bool(self.evidence.peers) and not unheard)
