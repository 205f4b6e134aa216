"""A peer that nobody saw: time-outs and lost connections name only their victims.

A silent rank is a suspect when everyone else is accounted for.
"""

import re

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.states import ROOTED, FailureSignal, JobView, Log, ranks_of
from whyhang.analysis.live.states.logged_ranks import COALESCED
from whyhang.analysis.postmortem.no_rank_missing import explain_when_all_timed_out
from whyhang.knowledge.errors import role_of
from whyhang.knowledge.faults import ABORTED, SENT_BY_LAUNCHERS
from whyhang.knowledge.stacks import name_of, own_frame
from whyhang.model import Cause, Event, Fact, Stack
from whyhang.model.states import TRANSFERS


def explain_time_out(job: JobView, failure_signal: FailureSignal) -> Candidate:
    log = job.log
    events = log.of("timeout") or log.of("gloo_timeout", "counters", "barrier_reached") or log.errors("wait")
    events = [event for event in events if "repeat" not in event.values] or events or log.of("dump_signal")
    pending = [p for process in log.evidence.processes for p in process.pending if p.quote]
    ops, seqs = {p.call.op for p in pending} - {COALESCED}, {p.seq for p in pending}
    alike = len(seqs) <= 1 and len(ops) <= 1
    groups = {p.group for p in pending} or {event.values.get("guid", "") for event in log.of("timeout")}
    one_group = len(groups) <= 1
    stacks = [p.call.stack for p in pending] + _stacks(log)
    # Those that ended as a waiter does count too, in case their lines are not in the log.
    ended = set(ranks_of(event for event in log.of("exit") if event.number("status") in (1, ABORTED)))
    waiters = log.waiting | (ended - set(ranks_of(log.of("dump_signal"))))
    silent = log.silent(waiters)
    cause: Cause = "unknown"
    suspects: list[int] = []
    if log.of("folded"):
        reading = Fact("folded", events=log.of("folded")[:1])
    elif in_gloo := _in_gloo_too(log, silent):
        cause, in_nccl = "collective_mismatch", ranks_of(events)
        suspects = list(in_nccl) if len(in_nccl) == 1 < (log.size or 0) - 1 and log.size_is_stated else []
        reading = Fact("in_two_backends", ranks_of(in_gloo), events=in_gloo)
    elif not alike:
        reading = Fact("waited_apart")
        # A broadcast's sender may finish alone and go on, and sends and receives differ by design.
        went_on = min(pending, key=lambda p: p.seq or 0).call.op in ROOTED and len(seqs) > 1
        cause = "collective_mismatch" if one_group and not went_on and not ops & TRANSFERS else "unknown"
    elif len(silent) == 1 and (lines := log.may_wait_too(*silent)):
        reading = Fact("waits_too", sorted(silent), ranks_of(lines), events=lines[:1])
    elif one_group and _is_the_one_gap(job, events, waiters, silent):
        suspects, finished = list(silent), log.of("finished")
        ran_out = events and silent <= set(ranks_of(finished)) and events[0].values.get("numel") != "1"
        cause = "uneven_work" if ran_out else "rank_stuck"
        lines = [*_long_bars(log, events), *finished][:1]
        reading = Fact("said_finished" if ran_out else "alone_silent", suspects, events=lines)
    elif not silent and 1 < len(log.waiting) == log.size and log.of("timeout"):
        found = explain_when_all_timed_out(log, pending, one_group)
        cause = found.cause
        suspects = list(found.suspects)
        reading = found.facts[0]
    else:
        reading = Fact("victims_only", sorted(silent) if waiters else ())
    at = next(filter(None, map(own_frame, stacks)), None)
    sizes = len({p.call.shape for p in pending if p.call.shape})
    waited = _waited(log, events, stacks, alike and reading.kind != "batch_beside_call")
    facts = [waited._replace(ranks=ranks_of(events)) if log.of("timeout") and log.of("gloo_timeout") else waited]
    progress = log.of("progress")
    if log.of("timeout") and not pending:
        facts.append(Fact("dumps_name_calls"))
        # Torch 2.16 aborts the call some seconds before the process, and the host runs on in between.
        progress = log.not_after(progress, log.of("timeout"))
    facts += [reading, *failure_signal.facts]
    facts.append(Fact("lines", events=(log.of("counters") or log.of("dump_signal"))[:1]))
    facts += [Fact("gil_kept", ranks_of(log.of("gil_held")), events=[event]) for event in log.of("gil_held")[:1]]
    facts += [Fact("sizes_differ", number=sizes)] * (sizes > 1 and alike and one_group) + [Fact("wait_place", at=at)]
    facts += [Fact("last_progress", events=[event]) for event in progress[-1:]]
    return Candidate(cause, facts, suspects, None, None if suspects else at, "inferred")


def _in_gloo_too(log: Log, silent: set[int]) -> list[Event]:
    """Gloo's time-outs, where they are those of all the ranks that NCCL's are not."""
    in_nccl = ranks_of(log.of("timeout"))
    events = [event for event in log.of("gloo_timeout") if event.rank not in in_nccl]
    nameless = sum(event.number("times") or 1 for event in events if event.rank is None)
    return events if in_nccl and nameless >= len(silent) else []


def _stacks(log: Log) -> list[Stack]:
    processes = log.evidence.processes
    raised = (p.fatal_error.stack for p in processes if p.fatal_error and p.rank in log.waiting)
    return [*(thread.stack for p in processes for thread in p.threads if thread.main and thread.quote), *raised]


def _is_the_one_gap(job: JobView, events: list[Event], waiters: set[int], silent: set[int]) -> bool:
    log = job.log
    nameless = sum(event.number("times") or 1 for event in events if event.rank is None)
    if (
        len(silent) != 1
        or nameless > len(waiters - log.waiting)
        or (job.evidence_source.live and silent - job.ranks.keys())
    ):
        return False
    # A signal's counters are those of the default group, so they say nothing where another group timed out.
    seen_behind = set(ranks_of(log.of("dump_signal"))) - log.waiting if log.blocked_at else set()
    return len(waiters) > 1 or log.size_is_stated or silent <= seen_behind


def _waited(log: Log, events: list[Event], stacks: list[Stack], alike: bool) -> Fact:
    """One line for each different wait comes first."""
    waits: dict[tuple[str | None, str | None], Event] = {}
    for event in events:
        waits.setdefault((event.values.get("op"), event.values.get("seq")), event)
    fact = Fact("timed_out", sorted(log.waiting), events=[*waits.values(), *events])
    if not alike:
        return fact._replace(kind="timed_out_apart", names=[f"{op} {seq or ''}" for op, seq in waits if op][:4])
    if not events or "op" not in events[0].values:
        calls = [name_of(frame) for stack in stacks[:1] for frame in stack if frame.basename == "distributed_c10d.py"]
        return fact._replace(names=calls[-1:])
    groups = {event.values.get("name", "") for event in log.of("counters", "group")} - {"", "default_pg", "undefined"}
    is_barrier = (events[0].values["op"], events[0].values.get("numel")) == ("ALLREDUCE", "1")
    names = list(groups) if len(groups) == 1 else []
    return fact._replace(kind="timed_out_in", names=names, number=1 if is_barrier else None)


def _long_bars(log: Log, time_outs: list[Event]) -> list[Event]:
    """A bar that has run for as long as the others have waited is probably what they waited for."""
    limit_s = sum(event.number("timeout_ms") or 0 for event in time_outs[:1]) / 1000

    def elapsed_s(bar: Event) -> int:
        parts = re.findall(r"\d{1,3}", bar.values.get("elapsed", ""))
        return sum(int(part) * 60**place for place, part in enumerate(reversed(parts[-3:])))

    return [bar for bar in reversed(log.of("bar")) if 0.8 * limit_s < elapsed_s(bar) < 1.2 * limit_s]


def explain_lost_peer(job: JobView, failure_signal: FailureSignal) -> Candidate:
    log = job.log
    events = log.of("peer_gone") or log.errors("peer", "network") or log.of("key_timeout")
    silent = log.silent(log.waiting)
    lone = len(silent) == 1 and (len(log.waiting) > 1 or (log.size_is_stated and log.waiting)) and not log.of("folded")
    suspects = [rank for rank in silent if lone and _was_gone(job, rank)]
    facts = [Fact("lost_peer", sorted(log.waiting), suspects, events=events), *failure_signal.facts]
    facts += [Fact("its_end", [rank], number=job.ranks[rank].status) for rank in suspects if job.evidence_source.live]
    return Candidate("rank_died", facts, suspects, basis="inferred")


def _was_gone(job: JobView, rank: int) -> bool:
    """NCCL says the same of a broken link as of a dead peer, and a rank that the launcher had to end was alive."""
    process = job.ranks.get(rank) if job.evidence_source.live else None
    if job.evidence_source.live and (process is None or process.state != "exited"):
        return False
    roles = {role_of(p.fatal_error) for p in job.processes if p.fatal_error}
    closed = "peer" in roles or job.log.errors("peer") or any("peer" in e.values for e in job.log.of("peer_gone"))
    return bool(closed) or not (job.log.of("stopped") or (process and process.status in SENT_BY_LAUNCHERS))
