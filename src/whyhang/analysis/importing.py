"""A job that is only importing. Where it happens to be in that says nothing, and nobody is at fault."""

from whyhang.analysis.event_log import ranks_of
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.knowledge.imports import import_in
from whyhang.model import Fact

_AT_WORK = ("working", "busy")
"""The kinds of fact that open a finding about a thread which is not blocked."""


def unless_importing(candidate: Candidate) -> Candidate:
    """Return a candidate that accuses nobody, if the work that this one describes is an import.

    An import that is blocked, on a lock or a mount, is a hang like any other.
    """
    summary = candidate.facts[0]
    if summary.kind not in _AT_WORK or not summary.states:
        return candidate
    state = summary.states[-1]
    found = import_in(state.stack)
    if found is None:
        return candidate

    is_a_rank = state.process is not None and state.process.rank is not None
    ranks = sorted({*candidate.suspects, *summary.ranks, *ranks_of([state])}) if is_a_rank else []
    importing = Fact("importing", ranks, states=[state], at=found.at, names=[found.module] if found.module else [])
    return candidate._replace(
        cause="unknown",
        facts=[importing, *(fact for fact in candidate.facts if fact.kind in ("held_up", "waiting"))],
        suspects=(),
        involved=sorted(set(candidate.involved) - set(ranks)),
        went_wrong_at=None,
        stuck_at=found.at,
        in_library=None,
        proven=False,
        rule="is_importing",
    )
