"""A log in which every rank reports a time-out, so that no rank's silence is a lead.

A time-out shows that a host issued a call. It does not show that the GPU reached it, or that the calls fit each other.
"""

from collections.abc import Callable, Sequence

from whyhang.analysis.event_log import Log
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.states import ROOTED
from whyhang.analysis.live.states.logged_ranks import COALESCED
from whyhang.knowledge.events.torch import COUNTERS
from whyhang.model import Cause, Fact, Pending
from whyhang.model.states import TRANSFERS


def _calls_are_unnamed(log: Log, pending: Sequence[Pending]) -> Candidate | None:
    if pending:
        return None
    return Candidate("unknown", [Fact("calls_unnamed", total=_stated_size(log))])


def _all_send_or_all_receive(log: Log, pending: Sequence[Pending]) -> Candidate | None:
    operations = {one.call.op for one in pending}
    if len(operations) != 1 or not operations <= TRANSFERS:
        return None
    fact = Fact("all_in_one_half", call=pending[0].call, total=_stated_size(log))
    return Candidate(_if_all_are_seen(log, "group_cycle"), [fact])


def _sizes_differ(log: Log, pending: Sequence[Pending]) -> Candidate | None:
    if len({one.call.shape for one in pending if one.call.shape}) <= 1:
        return None
    # Sizes may differ in an all_to_all, and in a batch that every rank makes, such as an uneven all_gather.
    operations = {one.call.op for one in pending}
    if COALESCED in operations and len(operations) > 1:
        return Candidate("collective_mismatch", [Fact("batch_beside_call")])
    return Candidate("unknown", [Fact("sizes_may_not_fit")])


def _kernel_never_started(log: Log, pending: Sequence[Pending]) -> Candidate | None:
    """Suspect the ranks whose GPU never reached the call, if other ranks' did."""
    held_back = _ranks_whose_kernel(log, started=False)
    if not held_back:
        return None
    began = _ranks_whose_kernel(log, started=True)
    if not began:
        return Candidate("unknown", [Fact("no_gpu_reached", held_back)])
    lines = [event for event in log.of(COUNTERS) if event.rank in held_back][:1]
    lines += [event for event in log.of(COUNTERS) if event.rank in began][:1]
    return Candidate("rank_stuck", [Fact("gpu_never_reached", held_back, began, events=lines)], held_back)


_RULES: tuple[Callable[[Log, Sequence[Pending]], Candidate | None], ...] = (
    # The other rules compare the calls.
    _calls_are_unnamed,
    # Calls that cannot pair hang whatever the GPUs do, so they come before the kernels.
    _all_send_or_all_receive,
    _sizes_differ,
    _kernel_never_started,
)


def explain_when_all_timed_out(log: Log, pending: Sequence[Pending], one_group: bool) -> Candidate:
    """Say why ranks time out whose lines give one collective number, or none.

    The links come last, because what each rule finds would hang the job on sound links too.
    """
    if not one_group:
        return Candidate("unknown", [Fact("in_several_groups")], rule="in_several_groups")
    for rule in _RULES:
        if candidate := rule(log, pending):
            return candidate._replace(rule=rule.__name__.removeprefix("_"))
    all_began = set(_ranks_whose_kernel(log, started=True)) == log.waiting
    if not all_began and all(one.seq == 1 for one in pending):
        # Torch makes a group's communicator at its first call, and enqueues that only once every member has come.
        return Candidate("transport", [Fact("nothing_ever_completed", total=_stated_size(log))], rule="first_call")
    fact = Fact("all_gpus_began" if all_began else "all_timed_out", total=_stated_size(log))
    return Candidate(_if_all_are_seen(log, "transport"), [fact], rule="only_the_links_are_left")


def finished_on_some_ranks(log: Log, pending: Sequence[Pending]) -> Candidate | None:
    """Suspect the links where some ranks time out one collective later than the rest, and all have issued more.

    A rank that finished a collective had every member's part of it, so nobody stayed away. A root needs nobody's.
    """
    numbers = {one.seq for one in pending if one.seq}
    if len(numbers) != 2 or max(numbers) - min(numbers) != 1 or not all(one.seq for one in pending):
        return None
    calls = {(one.seq, one.call.op, one.call.shape) for one in pending}
    if len(calls) != len(numbers):
        return None

    behind = []
    ahead = []
    for process in log.evidence.processes:
        issued = {group.name: group.issued or 0 for group in process.history.groups} if process.history else {}
        for one in process.pending:
            if process.rank is None or issued.get(one.group, 0) <= max(numbers):
                return None
            if one.seq == max(numbers):
                ahead.append(process.rank)
            else:
                behind.append(process.rank)

    all_are_seen = log.size_is_stated and not log.silent(log.waiting)
    if not all_are_seen and any(one.seq == min(numbers) and one.call.op in ROOTED for one in pending):
        return None
    lines = [event for event in log.of(COUNTERS) if event.rank == ahead[0]][:1]
    return Candidate("transport", [Fact("one_collective_apart", ahead, behind, number=min(numbers), events=lines)])


def _ranks_whose_kernel(log: Log, started: bool) -> list[int]:
    ranks = []
    for process in log.evidence.processes:
        if process.rank is not None and any(one.started is started for one in process.pending):
            ranks.append(process.rank)
    return ranks


def _stated_size(log: Log) -> int | None:
    return log.size if log.size_is_stated else None


def _if_all_are_seen(log: Log, cause: Cause) -> Cause:
    """Return `cause` if the log gives the job's size. Otherwise its ranks may wait for one that is left out."""
    return cause if log.size_is_stated else "unknown"
