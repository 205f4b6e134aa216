"""A server that is not seen to owe anything. Where its rest is in doubt, or has timed out, nobody is at fault."""

from whyhang.analysis.live.causes.candidates import Candidate, call_site, waiting
from whyhang.analysis.live.graph import Graph, Node
from whyhang.analysis.live.graph.followers import operation_of, time_out_s
from whyhang.analysis.live.states import ranks_of
from whyhang.model import Fact

_LONG_ENOUGH_S = 24 * 3600.0
"""Whoever has set a time-out this long has thought of the rests."""


def explain_rest(graph: Graph) -> Candidate | None:
    """Return the candidate for a server whose streams wait for an event, or whose ranks wait for a request."""
    servers = graph.servers
    if not servers or not servers.seem_to_rest:
        return None
    if servers.streams and not servers.timed_out_at_rest:
        return _of_streams([stream for stream in servers.streams if stream.frame])
    followers = servers.followers
    if not followers:
        return None
    leaders = [start for start in graph.starts if start not in followers and start.frame][:1]
    evidence = [*(Fact("thread", states=[node], stack=node.stack) for node in leaders), *waiting(followers)]
    kind = "timed_out_at_rest" if servers.timed_out_at_rest else "may_await_a_request"
    return Candidate(
        cause="unknown",
        facts=[_of_followers(kind, followers), *evidence],
        stuck_at=call_site(followers[0]),
        basis="observed" if servers.timed_out_at_rest else "inferred",
        involved=ranks_of(followers),
        rule=kind,
    )


def notes_on_a_rest(graph: Graph) -> list[Fact]:
    """Return the note that a healthy server's ranks wait for a request in an operation that will time out."""
    servers = graph.servers
    if not servers or not servers.followers or not servers.rest:
        return []
    note = _of_followers("rest_has_a_time_out", servers.followers)
    return [note] if (note.number or 0) < _LONG_ENOUGH_S else []


def _of_streams(streams: list[Node]) -> Candidate:
    first = streams[0]
    facts = [Fact("may_await_an_event", at=first.frame), Fact("thread", states=[first], stack=first.stack)]
    return Candidate(cause="unknown", facts=facts, stuck_at=first.frame, basis="inferred", rule="may_await_an_event")


def _of_followers(kind: str, followers: list[Node]) -> Fact:
    limits_s = [limit_s for limit_s in map(time_out_s, followers) if limit_s]
    first = followers[0]
    names = [operation_of(first) or ""]
    return Fact(kind, states=followers, names=names, at=call_site(first), number=min(limits_s, default=None))
