"""A job at one moment, with its verdict."""

from typing import NamedTuple

from whyhang.cluster.exchange import View
from whyhang.model import Diagnosis, Evidence


class Look(NamedTuple):
    evidence: Evidence
    """Of every node that was heard from."""
    diagnosis: Diagnosis
    own: Evidence
    view: View = View()

    @property
    def saved(self) -> Evidence:
        """Each node saves its own part."""
        return self.view.own(self.own)
