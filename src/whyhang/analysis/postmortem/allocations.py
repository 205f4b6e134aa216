"""The allocator's warnings in a log, as a lead to an out-of-memory error that the job caught.

Torch 2.14 prints one whenever the driver refuses memory, also where freeing its cache and trying again then succeeds.
So a warning accuses nobody. It only says why a rank that is already suspected may have left the others.
"""

from whyhang.analysis.event_log import Log, ranks_of
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.knowledge.events.errors import ALLOCATION_FAILED
from whyhang.model import Cause, Fact

_CAUSES_OF_A_SKIPPED_STEP: tuple[Cause, ...] = ("collective_mismatch", "rank_stuck", "uneven_work", "unknown")
"""The causes as which a step can show that one rank skipped."""


def with_failed_allocations(log: Log, candidate: Candidate) -> Candidate:
    """Add to the candidate of a time-out the failed allocations that no training followed."""
    if not log.time_outs or candidate.cause not in _CAUSES_OF_A_SKIPPED_STEP:
        return candidate
    warnings = log.of(ALLOCATION_FAILED)
    if not candidate.suspects:
        ranks = ranks_of(warnings)
        if not ranks or len(ranks) >= (log.size or 0):
            return candidate
        return candidate._replace(facts=[*candidate.facts, Fact(ALLOCATION_FAILED.name, ranks, events=warnings[-1:])])

    warnings = [event for event in warnings if event.rank in candidate.suspects]
    if not warnings:
        return candidate
    lead = Fact("suspect_allocation_failed", ranks_of(warnings), events=warnings[-1:])
    candidate = candidate._replace(facts=[candidate.facts[0], lead, *candidate.facts[1:]])
    second_try_failed = "times" in warnings[-1].values
    if candidate.cause == "collective_mismatch" and second_try_failed:
        return candidate._replace(cause="swallowed_exception", went_wrong_at=None)
    return candidate
