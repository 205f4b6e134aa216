"""A scripted job with its answer."""

import dataclasses
from collections.abc import Sequence

from analysis.rules.scripted import Script


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(Script):
    name: str
    rule: str
    """The rule that has to decide."""
    culprits: Sequence[int]
    """The ranks that the script makes go wrong. It is empty where no rank can be told to be at fault."""
    near_miss_of: Sequence[str] = ()
    """The rules that this job comes close to, and that have to be tried and stay silent."""
