"""The ranks of a job that is known only from its logs, as far as the wait graph can use them.

A log is no snapshot. Its ranks were ended afterwards, and many are left out of it, so only their counters are kept.
"""

from whyhang.analysis.event_log import Log
from whyhang.knowledge.events.torch import TIMEOUT
from whyhang.model import History, Process

COALESCED = "coalesced"
"""The operation that stands for a batch of calls, of any kind and size."""
_MAX_UNSEEN_RANKS = 1 << 15
"""The graph has a node for every rank below the highest, and a garbled number can be very high."""


def counted_ranks(log: Log) -> tuple[Process, ...]:
    """Return the ranks whose counters of collectives can be compared with each other."""
    timed_out = bool(log.of(TIMEOUT))
    counted = []
    highest = 0
    for process in log.evidence.processes:
        if process.rank is None or process.history is None:
            continue
        if _is_comparable(process.history, timed_out, says_it_waited=process.rank in log.waiting):
            counted.append(Process(process.rank, history=process.history))
            highest = max(highest, process.rank)
    if highest > len(counted) + _MAX_UNSEEN_RANKS:
        return ()
    return tuple(counted)


def _is_comparable(history: History, timed_out: bool, says_it_waited: bool) -> bool:
    # NCCL's own lines, which show no completion, number the collectives differently from torch's time-outs.
    if history.completion_known != timed_out:
        return False
    if any(pending.call.op == COALESCED for pending in history.pending):
        return False
    return bool(history.pending) or not says_it_waited
