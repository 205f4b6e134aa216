"""The sentences that a report has for one kind of fact."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Words:
    """The sentences for one kind of fact, as Jinja2 templates.

    `wording/context.py` lists the variables that they may use, and `wording/templates.py` the filters. A template that
    renders as nothing is left out of the report.
    """

    summary: str = ""
    """A part of the finding's summary."""
    evidence: str = ""
    """A line of the finding's evidence. If it uses `line`, the fact's log lines are not cited a second time."""
    next_steps: list[str] = dataclasses.field(default_factory=list)
    """What to try, one step an item."""
