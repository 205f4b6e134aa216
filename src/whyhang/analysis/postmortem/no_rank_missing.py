"""A log in which every rank reports a time-out, so that no rank's silence is a lead.

A time-out shows that a host issued a call. It does not show that the GPU reached it, or that the calls fit each other.
"""

from collections.abc import Sequence

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.states import Log
from whyhang.analysis.live.states.logged_ranks import COALESCED
from whyhang.model import Cause, Fact, Pending
from whyhang.model.states import TRANSFERS


def explain_when_all_timed_out(log: Log, pending: Sequence[Pending], one_group: bool) -> Candidate:
    """Say why ranks time out whose lines give one collective number, or none.

    The links come last, because each of the other readings would hang the job on sound links too.
    """
    total = log.size if log.size_is_stated else None
    if not one_group:
        return Candidate("unknown", [Fact("in_several_groups")])
    if not pending:
        return Candidate("unknown", [Fact("calls_unnamed", total=total)])

    operations = {one.call.op for one in pending}
    if len(operations) == 1 and operations <= TRANSFERS:
        fact = Fact("all_in_one_half", call=pending[0].call, total=total)
        return Candidate(_if_all_are_seen(log, "group_cycle"), [fact])
    if len({one.call.shape for one in pending if one.call.shape}) > 1:
        # Sizes may differ in an all_to_all, and in a batch that every rank makes, such as an uneven all_gather.
        if COALESCED in operations and len(operations) > 1:
            return Candidate("collective_mismatch", [Fact("batch_beside_call")])
        return Candidate("unknown", [Fact("sizes_may_not_fit")])
    return _by_started_kernels(log, total)


def _by_started_kernels(log: Log, total: int | None) -> Candidate:
    began = _ranks_whose_kernel(log, started=True)
    held_back = _ranks_whose_kernel(log, started=False)
    if began and held_back:
        lines = [event for event in log.of("counters") if event.rank in held_back][:1]
        lines += [event for event in log.of("counters") if event.rank in began][:1]
        fact = Fact("gpu_never_reached", held_back, began, events=lines)
        return Candidate("rank_stuck", [fact], held_back)
    if held_back:
        return Candidate("unknown", [Fact("no_gpu_reached", held_back)])
    kind = "all_gpus_began" if set(began) == log.waiting else "all_timed_out"
    return Candidate(_if_all_are_seen(log, "transport"), [Fact(kind, total=total)])


def _ranks_whose_kernel(log: Log, started: bool) -> list[int]:
    ranks = []
    for process in log.evidence.processes:
        if process.rank is not None and any(one.started is started for one in process.pending):
            ranks.append(process.rank)
    return ranks


def _if_all_are_seen(log: Log, cause: Cause) -> Cause:
    """Where the log does not give the job's size, the ranks in it may wait for one that is left out."""
    return cause if log.size_is_stated else "unknown"
