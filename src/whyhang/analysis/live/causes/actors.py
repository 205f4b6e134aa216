"""A Ray actor that was never given the call in which its peers wait for it."""

from whyhang.analysis.live.causes.candidates import Candidate, call_site, waiting
from whyhang.analysis.live.graph import Node, RootCause
from whyhang.analysis.live.states import ranks_of
from whyhang.knowledge.stacks import name_of, own_code
from whyhang.model import Fact


def left_idle(root_cause: RootCause) -> list[Node]:
    return [target for node in root_cause.operations for target in node.targets if target.kind == "idle_actor"]


def explain_idle_actors(root_cause: RootCause) -> Candidate:
    """Whoever makes the calls has left it out, so no rank is to blame."""
    idle, waiters = (
        left_idle(root_cause),
        [node for node in root_cause.nodes if node.kind == "collective"] or root_cause.waiters,
    )
    callers = [node for node in root_cause.threads if node.kind == "actor" and node.frame]
    call = waiters[0].position.call if waiters[0].position else None
    methods = [name_of(frame) for frame in own_code(waiters[0].stack)[-1:]]
    facts = [
        Fact("not_called", ranks_of(idle), ranks_of(waiters), call=call, names=methods),
        *waiting(root_cause.waiters),
    ]
    facts += [Fact("thread", states=[node], stack=node.stack) for node in callers[:2]]
    at = callers[-1].frame if callers else None
    return Candidate("collective_mismatch", facts, (), at, call_site(waiters[0]), involved=ranks_of(idle))
