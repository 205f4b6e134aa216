"""A Ray actor that was never given the call in which its peers wait for it."""

from whyhang.analysis.live.causes.candidates import Candidate, call_site, waiting
from whyhang.analysis.live.graph import Node, RootCause
from whyhang.analysis.live.states import ranks_of
from whyhang.knowledge.stacks import name_of, own_code
from whyhang.model import Fact, Kind

_MAX_CALLERS = 2
"""How many of the threads that wait for the actors are described."""


def left_idle(root_cause: RootCause) -> list[Node]:
    """Return the actors that a collective waits for, and that have no call to run."""
    return [target for node in root_cause.operations for target in node.targets if target.kind is Kind.IDLE_ACTOR]


def explain_idle_actors(root_cause: RootCause) -> Candidate:
    """Return a candidate that accuses no rank, since it is whoever makes the calls that has left the actors out."""
    idle_ranks = ranks_of(left_idle(root_cause))
    waiters = [node for node in root_cause.nodes if node.kind is Kind.COLLECTIVE] or root_cause.waiters
    callers = [node for node in root_cause.threads if node.kind is Kind.ACTOR and node.frame]
    first = waiters[0]
    call = first.position.call if first.position else None
    method_names = [name_of(outermost) for outermost in own_code(first.stack)[-1:]]

    facts = [Fact("not_called", idle_ranks, ranks_of(waiters), call=call, names=method_names)]
    facts += waiting(root_cause.waiters)
    for caller in callers[:_MAX_CALLERS]:
        facts.append(Fact("thread", states=[caller], stack=caller.stack))
    return Candidate(
        cause="collective_mismatch",
        facts=facts,
        went_wrong_at=callers[-1].frame if callers else None,
        stuck_at=call_site(first),
        involved=idle_ranks,
    )
