"""What the analysis concludes. It holds no sentence: `wording` has one for each kind of fact."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from whyhang.model.code import Block, Frame, Stack
from whyhang.model.diagnosis import Finding, Verdict
from whyhang.model.evidence import Check, Event
from whyhang.model.history import Call, Quote
from whyhang.model.job import Job
from whyhang.model.pace import Straggler
from whyhang.model.process import Error
from whyhang.model.states import State


class Fact(NamedTuple):
    """One statement. Its kind says which of the fields it uses."""

    kind: str
    ranks: Sequence[int] = ()
    others: Sequence[int] = ()
    states: Sequence[State] = ()
    """Whom it is about. A second one may be what the first waits for."""
    call: Call | None = None
    other_call: Call | None = None
    group: str | None = None
    stack: Stack = ()
    at: Frame | None = None
    block: Block | None = None
    error: Error | None = None
    number: float | None = None
    total: float | None = None
    names: Sequence[str] = ()
    """From the evidence: of hosts, operations, functions."""
    parts: Sequence["Fact"] = ()
    """Listed within its sentence."""
    check: Check | None = None
    events: Sequence[Event] = ()
    quotes: Sequence[Quote] = ()
    """These, and the lines of its events, are shown as evidence."""


class Explanation(NamedTuple):
    finding: Finding
    """Without its words."""
    facts: Sequence[Fact]
    branch: Block | None


class StateGroup(NamedTuple):
    """A party of the picture without its words."""

    states: Sequence[State]
    at: Frame | None
    is_root_cause: bool
    waits_for: tuple[int, ...] = ()
    is_origin: bool = False


class EvidenceSource(NamedTuple):
    """How the job was seen."""

    live: bool
    launched: bool
    """It was started under `whyhang run`."""
    reported: bool
    """By logs alone."""
    has_a_report: bool = False
    """Those logs hold a report of whyhang's."""


class Comparison(NamedTuple):
    """Of the ranks' paces."""

    stragglers: Sequence[Straggler] = ()
    """Without their words."""
    lacks: Literal["", "samples", "stacks", "readings", "peers"] = ""
    """Why there is no telling."""
    is_open: bool = False
    """The latest spells point another way than the answer, so more would be of use."""


class Conclusion(NamedTuple):
    verdict: Verdict
    job: Job
    evidence_source: EvidenceSource
    step: int | None = None
    explanations: Sequence[Explanation] = ()
    quiet_for_s: float | None = None
    idle_for_s: float | None = None
    state_groups: Sequence[StateGroup] = ()
    notes: Sequence[Fact] = ()
    comparison: Comparison = Comparison()
