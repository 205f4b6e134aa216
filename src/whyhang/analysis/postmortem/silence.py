"""Time-outs, which name only their victims. A silent rank is a suspect when everyone else is accounted for."""

from collections.abc import Callable

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of
from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.states import ROOTED, JobView
from whyhang.analysis.live.states.logged_ranks import COALESCED
from whyhang.analysis.postmortem.echoes import lines_of_ranks_that_timed_out
from whyhang.analysis.postmortem.no_rank_missing import explain_when_all_timed_out, finished_on_some_ranks
from whyhang.analysis.postmortem.progress_bars import bars_as_long_as_the_wait, fact_of, long_work_beside
from whyhang.knowledge import faults, torch_frames
from whyhang.knowledge.events.engines import FOLDED
from whyhang.knowledge.events.job import FINISHED, INTERRUPT_CAUGHT, PROGRESS
from whyhang.knowledge.events.launchers import EXIT, SIGNALLED
from whyhang.knowledge.events.torch import (
    COUNTERS,
    DUMP_SIGNAL,
    GIL_HELD,
    GLOO_TIMEOUT,
    TIMED_OUT,
    TIMEOUT,
    group_size_of,
)
from whyhang.knowledge.stacks import operation_in, own_frame
from whyhang.model import Event, Fact, Frame, Stack
from whyhang.model.states import TRANSFERS

_STATUSES_OF_A_WAITER = (1, faults.ABORTED)
"""A rank that times out ends with an exception, or is aborted by the watchdog."""
_UNNAMED_GROUPS = frozenset({"", "default_pg", "undefined"})
"""The descriptions that torch gives the default group, and a group that has none."""
_MAX_WAITS_SHOWN = 4


class _TimeOut:
    """What the evidence shows of a time-out: who waited in what, and who said nothing."""

    def __init__(self, job: JobView) -> None:
        log = job.log
        self.job = job
        self.log = log
        self.events = _most_telling_lines(log)
        self.pending = [pending for process in log.evidence.processes for pending in process.pending if pending.quote]
        self.stacks = [pending.call.stack for pending in self.pending] + _other_stacks(log)

        self.operations = {pending.call.op for pending in self.pending} - {COALESCED}
        self.numbers = {pending.seq for pending in self.pending}
        self.in_one_call = len(self.numbers) <= 1 and len(self.operations) <= 1
        groups = {pending.group for pending in self.pending}
        if not groups:
            groups = {event.values.get("guid", "") for event in log.of(TIMEOUT)}
        self.in_one_group = len(groups) <= 1

        # Ranks that ended as a waiter does count too, in case their lines are not in the log.
        ended = ranks_of(event for event in log.of(EXIT) if event.number("status") in _STATUSES_OF_A_WAITER)
        self.waiters = log.waiting | (set(ended) - set(ranks_of(log.of(DUMP_SIGNAL))))
        self.silent = log.silent(self.waiters)
        self.long_work = long_work_beside(log, self.events)


def _most_telling_lines(log: Log) -> list[Event]:
    """Return the lines that report the time-out, of the kind that says the most about the call."""
    events = log.of(TIMEOUT) or lines_of_ranks_that_timed_out(log) or log.errors("wait")
    first_reports = [event for event in events if "repeat" not in event.values]
    return first_reports or events or log.of(DUMP_SIGNAL)


def _other_stacks(log: Log) -> list[Stack]:
    """Return the stacks of the main threads that a log shows, and then those of the waiters' errors."""
    stacks = []
    for process in log.evidence.processes:
        stacks += [thread.stack for thread in process.threads if thread.main and thread.quote]
    for process in log.evidence.processes:
        if process.fatal_error and process.rank in log.waiting:
            stacks.append(process.fatal_error.stack)
    return stacks


def _lines_were_folded(time_out: _TimeOut) -> Candidate | None:
    folded = time_out.log.of(FOLDED)
    if not folded:
        return None
    return Candidate("unknown", [Fact(FOLDED.name, events=folded[:1])])


def _in_two_backends(time_out: _TimeOut) -> Candidate | None:
    """Find a mismatch where gloo's time-outs are those of all the ranks that NCCL's are not."""
    log = time_out.log
    with_nccl_time_outs = ranks_of(log.of(TIMEOUT))
    in_gloo = [event for event in log.of(GLOO_TIMEOUT) if event.rank not in with_nccl_time_outs]
    if not with_nccl_time_outs or not in_gloo or _count_unlabelled(in_gloo) < len(time_out.silent):
        return None
    in_nccl = ranks_of(time_out.events)
    is_one_against_many = len(in_nccl) == 1 and log.size_is_stated and (log.size or 0) > 2
    fact = Fact("in_two_backends", ranks_of(in_gloo), events=in_gloo)
    return Candidate("collective_mismatch", [fact], in_nccl if is_one_against_many else ())


def _all_issued_more(time_out: _TimeOut) -> Candidate | None:
    if not time_out.in_one_group:
        return None
    return finished_on_some_ranks(time_out.log, time_out.pending)


def _in_different_calls(time_out: _TimeOut) -> Candidate | None:
    if time_out.in_one_call:
        return None
    # A broadcast's sender may finish alone and go on, and sends and receives differ by design.
    earliest = min(time_out.pending, key=lambda pending: pending.seq or 0)
    sender_went_on = earliest.call.op in ROOTED and len(time_out.numbers) > 1
    is_a_mismatch = time_out.in_one_group and not sender_went_on and TRANSFERS.isdisjoint(time_out.operations)
    return Candidate("collective_mismatch" if is_a_mismatch else "unknown", [Fact("waited_apart")])


def _silent_rank_waits_too(time_out: _TimeOut) -> Candidate | None:
    if len(time_out.silent) != 1:
        return None
    (rank,) = time_out.silent
    lines = time_out.log.may_wait_too(rank)
    if not lines:
        return None
    return Candidate("unknown", [Fact("waits_too", [rank], ranks_of(lines), events=lines[:1])])


def _interrupted_first(time_out: _TimeOut) -> Candidate | None:
    """Suspect the ranks that an interrupt took out of their own code, after which the others timed out."""
    log = time_out.log
    interrupts = [event for event in _before_the_time_out(time_out, log.errors("interrupt")) if event.stack]
    left = [event for event in interrupts if event.rank not in log.waiting and not operation_in(event.stack)]
    if not left:
        return None
    suspects = ranks_of(left) or log.lone_silent
    fact = Fact("interrupted_first", suspects, stack=left[0].stack, events=left[:1])
    return Candidate("rank_died", [fact], suspects, went_wrong_at=own_frame(left[0].stack))


def _before_the_time_out(time_out: _TimeOut, events: list[Event]) -> list[Event]:
    """Return the events that precede the time-outs in a file which has both."""
    files = {event.quote.file for event in time_out.events if event.quote}
    earlier = time_out.log.not_after(events, time_out.events)
    return [event for event in earlier if event.quote and event.quote.file in files]


def _one_rank_is_silent(time_out: _TimeOut) -> Candidate | None:
    """Suspect the only rank that reports no time-out."""
    if not time_out.in_one_group or not _all_but_one_are_accounted_for(time_out):
        return None
    events = time_out.events
    suspects = list(time_out.silent)
    finished = time_out.log.of(FINISHED)
    lines = [*bars_as_long_as_the_wait(time_out.log, events), *finished][:1]
    # Ranks that wait in a barrier, which has one element, have no work left over.
    has_work_left = bool(events) and events[0].values.get("numel") != "1"
    if has_work_left and suspects[0] in ranks_of(finished):
        return Candidate("uneven_work", [Fact("said_finished", suspects, events=lines)], suspects)
    world_size = time_out.log.size if time_out.log.size_is_stated else None
    return Candidate("rank_stuck", [Fact("alone_silent", suspects, total=world_size, events=lines)], suspects)


def _one_member_is_silent(time_out: _TimeOut) -> Candidate | None:
    """Suspect the only member of a subgroup that reports no time-out, where the others' ranks are evenly spaced."""
    events = time_out.events
    sizes = {group_size_of(event.values) for event in events}
    if not time_out.in_one_group or len(sizes) != 1 or _count_unlabelled(events):
        return None
    size = sizes.pop()
    seen = {(event.number("member") or 0, event.rank or 0) for event in events}
    rank_by_member = dict(seen)
    if size is None or len(seen) != len(rank_by_member) or not 2 <= len(seen) == size - 1:
        return None

    first, second = sorted(rank_by_member)[:2]
    stride = (rank_by_member[second] - rank_by_member[first]) // (second - first)
    group = {(member, rank_by_member[first] + (member - first) * stride) for member in range(size)}
    if not seen < group:
        return None
    ((_, rank),) = group - seen
    if rank < 0 or rank in time_out.waiters or time_out.log.may_wait_too(rank):
        return None
    return Candidate("rank_stuck", [Fact("member_silent", [rank], total=size)], [rank])


def _no_rank_is_silent(time_out: _TimeOut) -> Candidate | None:
    log = time_out.log
    all_say_they_waited = len(log.waiting) > 1 and len(log.waiting) == log.size
    if time_out.silent or not all_say_they_waited or not log.of(TIMEOUT):
        return None
    return explain_when_all_timed_out(log, time_out.pending, time_out.in_one_group)


def _work_goes_on(time_out: _TimeOut) -> Candidate | None:
    work = time_out.long_work
    if work is None or not work.is_seen_at_work:
        return None
    suspects = [rank for rank in ranks_of([work.bar]) if rank in time_out.silent]
    return Candidate("rank_stuck", [Fact("busy_meanwhile", suspects)], suspects)


_RULES: tuple[Callable[[_TimeOut], Candidate | None], ...] = (
    # Ray prints one line for many ranks, and then no rank's silence means anything.
    _lines_were_folded,
    # Different numbers are no mismatch where the counters show that every rank went the same way.
    _all_issued_more,
    # These three show that a rank which seems silent may be waiting somewhere else, so they must clear it first.
    _in_two_backends,
    _in_different_calls,
    _silent_rank_waits_too,
    # This says why a rank is silent.
    _interrupted_first,
    # The whole job is tried before a subgroup. These two and the next exclude each other.
    _one_rank_is_silent,
    _one_member_is_silent,
    _no_rank_is_silent,
    # Several ranks are silent, so a bar is the only lead.
    _work_goes_on,
)
"""The explanations of a time-out. The first that fits gives the cause, the suspects and one fact."""


def explain_time_out(job: JobView, signal: FailureSignal) -> Candidate:
    """Return the candidate of a time-out that no other failure signal explains."""
    time_out = _TimeOut(job)
    found = _first_that_fits(time_out)
    at = next(filter(None, map(own_frame, time_out.stacks)), None)

    facts = [_summary(time_out, reason=found.facts[0])]
    if _watchdog_names_no_call(time_out):
        facts.append(Fact("dumps_name_calls"))
    facts += [*_what_went_before(time_out, found), found.facts[0], *signal.facts, *_circumstances(time_out, at)]
    return found._replace(facts=facts, stuck_at=None if found.suspects else at, basis="inferred")


def _what_went_before(time_out: _TimeOut, found: Candidate) -> list[Fact]:
    """Return the facts of an interrupt and of a progress bar before the time-out, where those may explain it."""
    log = time_out.log
    facts = []
    interrupts = [*log.interrupts, *log.of(SIGNALLED, INTERRUPT_CAUGHT)]
    if found.cause != "rank_died" and (earlier := _before_the_time_out(time_out, interrupts)):
        facts.append(Fact("interrupted_before", ranks_of(earlier), events=earlier[:1]))
    work = time_out.long_work
    if work and found.cause in ("rank_stuck", "unknown") and (time_out.silent or not log.size_is_stated):
        facts.append(fact_of(work, time_out.events[0]))
    return facts


def _first_that_fits(time_out: _TimeOut) -> Candidate:
    for rule in _RULES:
        if candidate := rule(time_out):
            return candidate._replace(rule=candidate.rule or rule.__name__.removeprefix("_"))
    silent = sorted(time_out.silent) if time_out.waiters else []
    return Candidate("unknown", [Fact("victims_only", silent)], rule="victims_only")


def _count_unlabelled(events: list[Event]) -> int:
    """Return how many lines without a rank these events stand for."""
    return sum(event.number("times") or 1 for event in events if event.rank is None)


def _all_but_one_are_accounted_for(time_out: _TimeOut) -> bool:
    """Whether just one rank is silent, and its lines are not simply unlabelled or left out of the evidence."""
    job = time_out.job
    log = time_out.log
    if len(time_out.silent) != 1:
        return False
    # A line without a rank may be the silent rank's, unless a rank that is known to have waited has no line of its own.
    without_a_line = (time_out.waiters - log.waiting) | (log.victims - set(ranks_of(time_out.events)))
    if _count_unlabelled(time_out.events) > len(without_a_line):
        return False
    if job.evidence_source.live and not time_out.silent <= job.ranks.keys():
        return False
    if len(time_out.waiters) > 1 or log.size_is_stated:
        return True
    # A dump signal's counters are those of the default group, so they say nothing where another group timed out.
    seen_behind = set(ranks_of(log.of(DUMP_SIGNAL))) - log.waiting
    return bool(log.blocked_at) and time_out.silent <= seen_behind


def _summary(time_out: _TimeOut, reason: Fact) -> Fact:
    """Return the fact that says who timed out in what. One line for each different wait comes first in it."""
    log = time_out.log
    events = time_out.events
    first_by_call: dict[tuple[str | None, str | None], Event] = {}
    for event in events:
        first_by_call.setdefault((event.values.get("op"), event.values.get("seq")), event)
    in_two_backends = log.of(TIMEOUT) and log.of(GLOO_TIMEOUT)
    ranks = ranks_of(events) if in_two_backends else sorted(log.waiting)
    lines = [*first_by_call.values(), *events]

    if not time_out.in_one_call or reason.kind == "batch_beside_call":
        calls = [f"{operation} {seq or ''}" for operation, seq in first_by_call if operation]
        return Fact("timed_out_apart", ranks, names=calls[:_MAX_WAITS_SHOWN], events=lines)
    if not events or "op" not in events[0].values:
        functions = torch_frames.c10d_functions(time_out.stacks[0]) if time_out.stacks else []
        return Fact(TIMED_OUT.name, ranks, names=functions[-1:], events=lines)

    groups = {event.values.get("name", "") for event in log.of_types_that(lambda row: row.names_group)}
    groups -= _UNNAMED_GROUPS
    is_a_barrier = events[0].values["op"] == "ALLREDUCE" and events[0].values.get("numel") == "1"
    return Fact(
        "timed_out_in",
        ranks,
        names=list(groups) if len(groups) == 1 else [],
        number=1 if is_a_barrier else None,
        events=lines,
    )


def _watchdog_names_no_call(time_out: _TimeOut) -> bool:
    return bool(time_out.log.of(TIMEOUT)) and not time_out.pending


def _circumstances(time_out: _TimeOut, at: Frame | None) -> list[Fact]:
    """Return the facts that a report of any time-out adds, whatever explains it."""
    log = time_out.log
    counters = log.of(COUNTERS) or log.of(DUMP_SIGNAL)
    facts = [Fact("lines", events=counters[:1])]
    if gil_held := log.of(GIL_HELD):
        facts.append(Fact("gil_kept", ranks_of(gil_held), events=gil_held[:1]))
    shapes = {pending.call.shape for pending in time_out.pending if pending.call.shape}
    if len(shapes) > 1 and time_out.in_one_call and time_out.in_one_group:
        facts.append(Fact("sizes_differ", number=len(shapes)))
    facts.append(Fact("wait_place", at=at))

    progress = log.of(PROGRESS)
    if _watchdog_names_no_call(time_out):
        # Torch 2.16 aborts the call some seconds before the process, and the host runs on in between.
        progress = log.not_after(progress, log.of(TIMEOUT))
    if progress:
        facts.append(Fact("last_progress", events=progress[-1:]))
    return facts
