"""Lost connections, which name only their victims. The one rank that reports none may be the peer that went."""

from whyhang.analysis.event_log import FailureSignal, Log
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.errors import role_of
from whyhang.knowledge.events.engines import FOLDED
from whyhang.knowledge.events.launchers import STOPPED
from whyhang.knowledge.events.rendezvous import KEY_TIMEOUT
from whyhang.knowledge.events.torch import LOST_PEER, PEER_GONE
from whyhang.knowledge.faults import SENT_BY_LAUNCHERS
from whyhang.model import Fact


def explain_lost_peer(job: JobView, signal: FailureSignal) -> Candidate:
    """Return the candidate of a lost connection that no other failure signal explains."""
    log = job.log
    events = log.of(PEER_GONE) or log.errors("peer", "network") or log.of(KEY_TIMEOUT)
    silent = _only_silent_rank(log)
    suspects = [silent] if silent is not None and _was_gone(job, silent) else []
    facts = [Fact(LOST_PEER.name, sorted(log.waiting), suspects, events=events), *signal.facts]
    if suspects and job.evidence_source.live:
        facts.append(Fact("its_end", suspects, number=job.ranks[suspects[0]].status))
    rule = "one_rank_lost_no_peer" if suspects else "victims_only"
    return Candidate("rank_died", facts, suspects, basis="inferred", rule=rule)


def _only_silent_rank(log: Log) -> int | None:
    """Return the one rank that says nothing, if enough of the others speak for its silence to mean something."""
    silent = log.silent(log.waiting)
    enough_speak = len(log.waiting) > 1 or (log.size_is_stated and len(log.waiting) == 1)
    if len(silent) != 1 or not enough_speak or log.of(FOLDED):
        return None
    return silent.pop()


def _was_gone(job: JobView, rank: int) -> bool:
    """Whether a rank may have ended before its peers lost it.

    NCCL says the same of a broken link as of a dead peer, and a rank that the launcher had to end was alive.
    """
    ended_by_the_launcher = bool(job.log.of(STOPPED))
    if job.evidence_source.live:
        process = job.ranks.get(rank)
        if process is None or process.state != "exited":
            return False
        ended_by_the_launcher = ended_by_the_launcher or process.status in SENT_BY_LAUNCHERS
    return not ended_by_the_launcher or _a_peer_closed_its_connection(job)


def _a_peer_closed_its_connection(job: JobView) -> bool:
    if any(process.fatal_error and role_of(process.fatal_error) == "peer" for process in job.processes):
        return True
    return bool(job.log.errors("peer")) or any("peer" in event.values for event in job.log.of(PEER_GONE))
