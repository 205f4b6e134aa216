"""The diagnosis of a job that has ended on this node. If it failed, the reason may be on another."""

import logging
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

logger = logging.getLogger(__name__)

_POLL_S = 0.1
_SILENT_WAIT_S = 4.0
"""How long we wait for the other nodes before we tell the user why we have not exited."""


def last_assessment(
    final_capture: Evidence,
    ending: Ending,
    *,
    stall: Assessment | None,
    intact: Evidence | None,
    hung: bool,
    exchange: Exchange,
    is_hurried: Callable[[], bool],
) -> Assessment:
    """Diagnose a job that has ended, and publish this node's part of the evidence.

    `final_capture` was taken after the end, and `stall` is the assessment of the stall that the job ended in.
    `intact` is the last capture in which none of our ranks had yet lost a peer.
    """
    own = deciding_evidence(final_capture, ending, stall=stall.own if stall else None, hung=hung)
    logger.debug("The job has ended: %s; explained by its last stall: %s", ending, own.stall is not None)
    failed_by_itself = not (ending.signal or ending.stopped_by_whyhang or ending.status == 0)
    if not failed_by_itself:
        exchange.publish(own if hung else replace(final_capture, ending=ending))
        exchange.declare(ended=True)
        view = stall.view if stall and own.stall else ClusterView()
        evidence = view.merged_with(own)
        return Assessment(evidence, view.answer or diagnose(evidence), own=own, view=view)

    before_the_loss = None
    if own.stall is None:
        before_the_loss = _before_losing_a_peer(intact, final_capture, ending)
    exchange.publish(before_the_loss or own)
    exchange.declare(ended=True, alarmed=True)
    view = _wait_for_other_nodes(exchange, is_hurried)

    was_stopped_elsewhere = exchange.stopped_elsewhere and lost_a_peer(final_capture)
    after_a_hang = hung or was_stopped_elsewhere or any(timed_out(capture) for capture in view.captures)
    if before_the_loss and after_a_hang:
        own = before_the_loss
    elif before_the_loss and exchange.sees_all_ranks:
        exchange.publish(own)
    elif own.stall and stall and not (view.captures or view.answer):
        view = stall.view

    evidence = view.merged_with(own)
    if own.stall is None and not after_a_hang:
        evidence = replace(evidence, stall=None)
    if before_the_loss and view.spans_nodes and not exchange.sees_all_ranks:
        own = before_the_loss  # A node that we did not hear may have hung, and `explain` may get its evidence.
    diagnosis = view.answer if after_a_hang and view.answer else diagnose(evidence)
    return Assessment(evidence, diagnosis, own=own, view=view)


def _before_losing_a_peer(intact: Evidence | None, final_capture: Evidence, ending: Ending) -> Evidence | None:
    """Return the capture that shows what our ranks were waiting for, if they then died of losing a peer.

    They no longer show that themselves, and it matters if a hang ended the peer.
    """
    if intact is None or came_too_early(intact, final_capture) or not lost_a_peer(final_capture):
        return None
    return replace(intact, ending=ending)


def _wait_for_other_nodes(exchange: Exchange, is_hurried: Callable[[], bool]) -> ClusterView:
    """Give the other nodes the time to reach their own verdict, since our exit may make the scheduler end them."""
    began = time.monotonic()
    has_told_the_user = False
    exchange.listen()
    while True:
        view = exchange.view()
        if view.settled and exchange.all_peers(lambda beat: beat.alarmed):
            return view
        waited_s = time.monotonic() - began
        if waited_s > exchange.grace_s or is_hurried():
            return view
        if waited_s > _SILENT_WAIT_S and not has_told_the_user:
            has_told_the_user = True
            say(f"The command has failed here. Waiting up to {exchange.grace_s:.0f} s to hear from the other nodes.")
        time.sleep(_POLL_S)
        exchange.listen_if_due()
