"""The allocator's warnings in a log, as a lead to an out-of-memory error that the job caught.

Torch 2.14 prints one whenever the driver refuses memory, also where freeing its cache and trying again then succeeds.
So a warning accuses nobody. It only says why a rank that is already suspected may have left the others.
"""

from whyhang.analysis.causes.clues import Clue
from whyhang.analysis.states import Log, ranks_of
from whyhang.model import Fact

_OF_A_SKIPPED_STEP = ("collective_mismatch", "rank_stuck", "uneven_work", "unknown")


def with_failed_allocations(log: Log, clue: Clue) -> Clue:
    """Add to the clue of a time-out the failed allocations that no training followed."""
    if not log.time_outs or clue.cause not in _OF_A_SKIPPED_STEP:
        return clue
    warnings = log.of("allocation_failed")
    if not clue.suspects:
        ranks = ranks_of(warnings)
        if not ranks or len(ranks) >= (log.size or 0):
            return clue
        return clue._replace(facts=[*clue.facts, Fact("allocation_failed", ranks, events=warnings[-1:])])

    warnings = [event for event in warnings if event.rank in clue.suspects]
    if not warnings:
        return clue
    lead = Fact("suspect_allocation_failed", ranks_of(warnings), events=warnings[-1:])
    clue = clue._replace(facts=[clue.facts[0], lead, *clue.facts[1:]])
    second_try_failed = "times" in warnings[-1].values
    if clue.cause == "collective_mismatch" and second_try_failed:
        return clue._replace(cause="swallowed_exception", went_wrong_at=None)
    return clue
