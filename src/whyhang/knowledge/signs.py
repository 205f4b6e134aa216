"""The failure signals of `knowledge/events`, by name."""

from typing import Literal, NamedTuple

from whyhang.knowledge.events.catalog import SIGNAL_TYPES
from whyhang.model import Cause


class Meaning(NamedTuple):
    cause: Cause
    shows: Literal["wait", "end", "nothing"]
    counts: str
    firm: bool


SIGNS = {
    row.name: Meaning(row.cause, row.shows, getattr(row, "counts", "if_derived"), row.firm) for row in SIGNAL_TYPES
}
SYMPTOMS = {row.name for row in SIGNAL_TYPES if row.is_symptom}
EXPLANATIONS = SIGNS.keys() - SYMPTOMS
DEPTH = {kind: depth for depth, kind in enumerate(SIGNS)}
OF_THE_MACHINE = frozenset(row.name for row in SIGNAL_TYPES if row.of_the_machine)
