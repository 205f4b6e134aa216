"""How a log says that processes have ended: their errors, and what the launcher and the kernel say of them."""

import re
import signal
from collections.abc import Iterator

from whyhang.analysis.states.endings import ended, raised
from whyhang.analysis.states.log import Log, Sign, error_of, ranks_of, said
from whyhang.knowledge.errors import failure_of, said_by
from whyhang.knowledge.faults import ABORTED, CRASHES
from whyhang.knowledge.stacks import own_frame
from whyhang.model import Error, Event, Fact
from whyhang.model.history import DEFAULT_GROUP


def own_failures(log: Log) -> Iterator[Sign]:
    """Only what comes before the first time-out or the launcher's clean-up: the rest follows from those."""
    aftermath = [*log.time_outs, *log.of("stopped", "signalled", "cancelled"), *log.interrupts]
    errors = log.errors("own")
    relayed = [event for event in errors if "index" in event.values or "rank" in event.values]
    errors = log.not_after(errors, aftermath) or log.not_after(relayed, log.time_outs)
    # A rank that goes on to wait like all the others got past its error, unless that was in the middle of a step.
    errors = [event for event in errors if event.rank not in log.waiting]
    if loader := log.not_after(log.of("loader_died", "loader_timeout"), aftermath):
        kind, ranks = loader[0].kind, ranks_of(loader)
        yield Sign(kind, [Fact(kind.replace("loader", "worker"), ranks, events=loader), Fact(kind)], ranks)
    if lines := log.not_after(log.of("out_of_memory", "cuda_error"), aftermath):
        yield _error(log, [event for event in lines if event.kind == lines[0].kind], errors)
    elif errors and not loader:
        yield _error(log, [e for e in errors if e.values.get("type") == errors[0].values.get("type")], errors)


def _error(log: Log, events: list[Event], errors: list[Event]) -> Sign:
    """`events` are lines about one kind of error. Those of `errors` are the last lines of tracebacks."""
    first, lines = events[0], {event.quote and (event.quote.file, event.quote.line) for event in events}
    traced = [e for e in errors if e.quote and (e.quote.file, e.quote.line) in lines]
    ranks = ranks_of([*events, *traced]) or _sole_failures(log)
    error = error_of(traced[0] if traced else first)
    if first.kind != "error" and failure_of(error) == "died":  # Its line is no traceback's, or not a whole one.
        error = Error("", said_by(first), "fatal", error.stack)
    ends = [e for e in log.of("exit") if e.rank in ranks and e.number("status") not in (-15, -9)]
    lived_on = {*ranks_of(log.of("stopped", "dump_signal")), *log.waiting}
    fatal = first.kind == "cuda_error" or any("uncaught" in event.values for event in traced)
    caught = not fatal and (bool(lived_on & set(ranks)) or not (traced or ends) or "thread" in first.values)
    sign = raised(error, ranks, events[:2])
    if caught and (log.time_outs or not (traced or log.of("exit"))):
        kind, guess = "caught" if log.time_outs else "caught_last", () if ranks else log.lone_silent
        sure = log.waiting and not guess and not log.waiting & set(ranks)
        had = Fact("had_error", ranks, error=error, events=events[:2])
        facts = [had, Fact(kind, sorted(log.waiting - set(ranks)), guess), *sign.facts[1:]]
        sign = Sign(kind, facts, ranks or guess, "reported" if sure else "inferred", at=own_frame(error.stack))
    if len(ranks) > 1 and len(ranks) >= (log.size or 0):
        sign = sign._replace(points_at=(), facts=[*sign.facts, Fact("every_rank")])
    return sign._replace(facts=[*sign.facts, Fact("lines", events=[*(ends or log.of("exit"))[:1], *log.time_outs[:1]])])


def _sole_failures(log: Log) -> tuple[int, ...]:
    """Whose an unlabelled error is. Where some errors are echoes, the launcher's list cannot tell."""
    failed = ranks_of(event for event in log.of("exit") if (event.number("status") or 0) > 0)
    echoes = log.time_outs or log.of("peer_gone") or log.errors("peer", "network", "nccl", "rendezvous")
    return () if echoes else failed


def kills(log: Log) -> Iterator[Sign]:
    exits = log.of("exit")
    by_launcher = {event.values.get("pid") for event in log.of("stopped", "forced")} - {None}
    crashed = [e for e in exits if e.number("status") in CRASHES and e.values.get("pid") not in by_launcher]
    # Slurm and mpirun end the survivors with KILL.
    others = [e for e in exits if e.number("status") not in CRASHES]
    crashed = [
        *log.not_after([e for e in crashed if "tasks" not in e.values], [*log.time_outs, *log.of("signalled")]),
        *log.not_after([e for e in crashed if "tasks" in e.values], [*log.time_outs, *log.of("cancelled"), *others]),
    ]
    pids = {event.values.get("pid") for event in exits}
    # Slurm reports a kill for memory only when the step ends.
    names = re.compile("python|pt_|ray::")
    killed = (e for e in log.of("kernel_oom") if e.values.get("pid") in pids or names.match(e.values.get("name", "")))
    memory = [*log.of("host_oom"), *killed]
    if crashed:
        status = crashed[0].number("status")
        crashed = [event for event in crashed if event.number("status") == status]
        sign = ended(status, ranks_of(crashed), crashed)
        is_for_memory = memory and status == -signal.SIGKILL
        yield sign._replace(facts=[sign.facts[0], Fact("host_oom", events=memory[:2])]) if is_for_memory else sign
    elif memory:
        lines = [*memory[:2], *(event for event in exits if "word" in event.values), *log.time_outs]
        sign = said("host_oom", lines, log.lone_silent)
        yield sign if (exits or log.of("host_oom")) and not log.lone_silent else sign._replace(basis="inferred")
    elif crashes := log.not_after(log.of("crash"), [*log.time_outs, *log.of("size_mismatch")]):
        yield said("crash", crashes, ranks_of(crashes))


def echoes(log: Log) -> Iterator[Sign]:
    """The launcher's "Root Cause" is only the first process that it saw end, so it is named and not blamed."""
    if log.of("timeout", "gloo_timeout", "counters", "barrier_reached", "dump_signal") or log.errors("wait"):
        yield Sign("timed_out")
    if events := log.of("remote_error"):
        group = {events[0].values.get("guid", "?")} - {DEFAULT_GROUP}
        yield Sign("remote_error", [Fact("remote_error", names=list(group), events=events)], waiting=ranks_of(events))
    if log.of("peer_gone", "key_timeout") or log.errors("peer", "network"):
        yield Sign("lost_peer")
    if events := log.errors("nccl"):
        yield said("nccl_error", events[:2], (), Fact("lines", events=log.of("nccl_warning")[:2]))
    if exits := [event for event in log.of("exit") if event.number("status")]:
        status = exits[0].number("status") or 0
        facts = [Fact("ended", ranks_of(exits[:1]), number=status, events=exits), Fact("no_reason")]
        facts += [Fact("watchdog_abort")] * (status == ABORTED)
        yield Sign("exit_status" if status > 0 else "exit_signal", facts)
