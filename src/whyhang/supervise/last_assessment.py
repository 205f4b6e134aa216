"""The last word on a job that has ended here. If it failed, the reason may be on another node."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from whyhang.analysis.live.states.endings import lost_a_peer, timed_out
from whyhang.cluster.exchange import Exchange
from whyhang.cluster.view import ClusterView
from whyhang.diagnosing import diagnose
from whyhang.model import Ending, Evidence
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.endings import came_too_early, deciding_evidence
from whyhang.supervise.outputs import say

_POLL_S = 0.1
_UNREMARKED_S = 4.0


def last_assessment(
    remains: Evidence,
    ending: Ending,
    stall: Assessment | None,
    intact: Evidence | None,
    hung: bool,
    exchange: Exchange,
    hurry: Callable[[], bool],
) -> Assessment:
    """`intact` is the last capture in which none of our ranks had yet lost a peer."""
    own = deciding_evidence(remains, ending, stall.own if stall else None, hung)
    if ending.signal or ending.stopped_by_whyhang or ending.status == 0:
        exchange.publish(own if hung else replace(remains, ending=ending))
        exchange.declare(ended=True)
        view = stall.view if stall and own.stall else ClusterView()
        evidence = view.merged_with(own)
        return Assessment(evidence, view.answer or diagnose(evidence), own, view)
    intact = None if intact and came_too_early(intact, remains) else intact
    # Ranks that have lost a peer no longer show what they were waiting for, which matters if a hang ended the peer.
    waiting = replace(intact, ending=ending) if intact and own.stall is None and lost_a_peer(remains) else None
    exchange.publish(waiting or own)
    exchange.declare(ended=True, alarmed=True)
    view = _hear_the_others(exchange, hurry)
    after_a_hang = hung or (exchange.stopped_elsewhere and lost_a_peer(remains)) or any(map(timed_out, view.captures))
    if waiting and after_a_hang:
        own = waiting
    elif waiting and exchange.sees_all_ranks:
        exchange.publish(own)
    elif own.stall and stall and not (view.captures or view.answer):
        view = stall.view
    evidence = view.merged_with(own)
    if own.stall is None and not after_a_hang:
        evidence = replace(evidence, stall=None)
    own = waiting if waiting and view.spans_nodes and not exchange.sees_all_ranks else own
    return Assessment(evidence, (view.answer if after_a_hang else None) or diagnose(evidence), own, view)


def _hear_the_others(exchange: Exchange, hurry: Callable[[], bool]) -> ClusterView:
    """Our exit may make the scheduler end them, so they get the time to reach their own verdict too."""
    began, remarked = time.monotonic(), False
    exchange.listen()
    while not ((view := exchange.view()).settled and exchange.all_are(lambda beat: beat.alarmed)):
        waited = time.monotonic() - began
        if waited > exchange.grace_s or hurry():
            break
        if waited > _UNREMARKED_S and not remarked:
            remarked = True
            say(f"The command has failed here. Waiting up to {exchange.grace_s:.0f} s to hear from the other nodes.")
        time.sleep(_POLL_S)
        exchange.listen_if_due()
    return view
