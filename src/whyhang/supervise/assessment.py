"""A job at one moment, with its verdict."""

from typing import NamedTuple

from whyhang.cluster.view import ClusterView
from whyhang.model import Diagnosis, Evidence


class Assessment(NamedTuple):
    evidence: Evidence
    """The merged evidence of every node that was heard from."""
    diagnosis: Diagnosis
    own: Evidence
    """This node's evidence alone."""
    view: ClusterView = ClusterView()

    @property
    def evidence_to_save(self) -> Evidence:
        """This node's part of the evidence, and also the others' if those will be nowhere else on its disk."""
        if self.view.by_store:
            return self.evidence
        return self.view.with_peer_facts(self.own)

    @property
    def covers_all_nodes(self) -> bool:
        """Whether the diagnosis rests on the evidence of every node of a job that has several."""
        if self.view.answer is not None:
            return True
        has_unheard_node = any(gap.kind == "unheard" for gap in self.evidence.gaps)
        return bool(self.evidence.peers) and not has_unheard_node
