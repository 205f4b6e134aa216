"""How a log says that processes have ended: their errors, and what the launcher and the kernel say of them."""

import re
import signal
from collections.abc import Iterator

from msgspec.structs import replace

from whyhang.analysis.event_log import FailureSignal, Log, error_of, ranks_of, said
from whyhang.analysis.live.states.endings import advice, ended, nccl_failed, raised
from whyhang.analysis.postmortem.last_lines import after_a_failed_task
from whyhang.knowledge.faults import ABORTED, CRASHES
from whyhang.knowledge.reasons import reason_of
from whyhang.knowledge.stacks import is_launcher, own_frame
from whyhang.model import Event, Fact
from whyhang.model.history import DEFAULT_GROUP

_DETAILS = ("bad_index", "loader_shm", "forked_cuda", "amd_bug")


def own_failures(log: Log) -> Iterator[FailureSignal]:
    """Only what comes before the first time-out or the launcher's clean-up: the rest follows from those."""
    aftermath = [*log.time_outs, *log.of("stopped", "signalled", "cancelled", "preempted"), *log.interrupts]
    errors = log.errors("own")
    relayed = [event for event in errors if "index" in event.values or "rank" in event.values]
    errors = log.not_after(errors, aftermath) or log.not_after(relayed, log.time_outs)
    # A rank that goes on to wait like all the others got past its error, unless that was in the middle of a step.
    errors = [event for event in errors if event.rank not in log.waiting]
    echoes = [*log.of("peer_gone"), *log.errors("peer", "network", "nccl", "mismatch", "rendezvous")]
    words = log.not_after(log.of("last_words"), [*aftermath, *echoes])
    if loader := log.not_after(log.of("loader_died", "loader_timeout"), aftermath):
        kind, ranks = loader[0].kind, ranks_of(loader)
        facts = [Fact(kind.replace("loader", "worker"), ranks, events=loader), _why(words, advice(error_of(loader[0])))]
        yield FailureSignal(kind, facts, ranks)
    if lines := log.not_after(log.of("out_of_memory", "cuda_error"), aftermath):
        yield _error(log, [event for event in lines if event.kind == lines[0].kind], errors, words)
    elif not loader and (first := errors or words):
        alike = [e for e in first if e.values.get("type") == first[0].values.get("type")]
        yield _error(log, alike, errors, words)


def _why(words: list[Event], otherwise: Fact) -> Fact:
    """A kernel or a worker says why, just before the error that only says that it failed."""
    known = [event for event in words if reason_of(error_of(event)) in _DETAILS]
    return advice(error_of(known[0]))._replace(events=known[:1]) if known else otherwise._replace(events=words[:1])


def _error(log: Log, events: list[Event], errors: list[Event], words: list[Event]) -> FailureSignal:
    """`events` are lines about one kind of error. Those of `errors` are the last lines of tracebacks."""
    first, lines = events[0], {event.quote and (event.quote.file, event.quote.line) for event in events}
    traced = [e for e in errors if e.quote and (e.quote.file, e.quote.line) in lines]
    ranks = ranks_of([*events, *traced]) or _sole_failures(log)
    error = error_of(traced[0] if traced else first, whole=True)
    if first.kind != "error" and reason_of(error) == "died":  # Its line is no traceback's, or not a whole one.
        error = replace(error_of(first), stack=error.stack)
    ends = [e for e in log.of("exit") if e.rank in ranks and e.number("status") not in (-15, -9)]
    lived_on = {*ranks_of(log.of("stopped", "dump_signal")), *log.waiting}
    fatal = first.kind in ("cuda_error", "last_words") or any("uncaught" in event.values for event in traced)
    is_unended = not ends and (not traced or bool(error.stack and log.time_outs))
    caught = not fatal and (bool(lived_on & set(ranks)) or is_unended or "thread" in first.values)
    failure_signal = raised(error, ranks, events[:2])
    shown = replace(error, message=traced[0].values.get("message", "")) if traced and error.type else error
    causes = [Fact("because", events=[event]) for event in traced[:1] if "because" in event.values]
    failure_signal = failure_signal._replace(
        facts=[failure_signal.facts[0]._replace(error=shown), _why(words, failure_signal.facts[1]), *causes]
    )
    if caught and (log.time_outs or not (traced or log.of("exit"))):
        kind, guess = "caught" if log.time_outs else "caught_last", () if ranks else log.lone_silent
        sure = log.waiting and not guess and not log.waiting & set(ranks)
        had = Fact("had_error", ranks, error=shown, events=events[:2])
        facts = [had, Fact(kind, sorted(log.waiting - set(ranks)), guess), *failure_signal.facts[1:]]
        failure_signal = FailureSignal(
            kind, facts, ranks or guess, "reported" if sure else "inferred", at=own_frame(error.stack)
        )
    if len(ranks) > 1 and len(ranks) >= (log.size or 0):
        failure_signal = failure_signal._replace(points_at=(), facts=[*failure_signal.facts, Fact("every_rank")])
    return failure_signal._replace(
        facts=[*failure_signal.facts, Fact("lines", events=[*(ends or log.of("exit"))[:1], *log.time_outs[:1]])]
    )


def _sole_failures(log: Log) -> tuple[int, ...]:
    """Whose an unlabelled error is. Where some errors are echoes, the launcher's list cannot tell."""
    failed = ranks_of(e for e in log.of("exit") if (e.number("status") or 0) > 0 or e.number("status") == ABORTED)
    echoes = log.time_outs or log.of("peer_gone") or log.errors("peer", "network", "nccl", "rendezvous")
    return () if echoes else failed


def kills(log: Log) -> Iterator[FailureSignal]:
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
        failure_signal = ended(status, ranks_of(crashed), crashed)
        is_for_memory = memory and status == -signal.SIGKILL
        yield (
            failure_signal._replace(facts=[failure_signal.facts[0], Fact("host_oom", events=memory[:2])])
            if is_for_memory
            else failure_signal
        )
    elif memory:
        lines = [*memory[:2], *(event for event in exits if "word" in event.values), *log.time_outs]
        failure_signal = said("host_oom", lines, log.lone_silent)
        yield (
            failure_signal
            if (exits or log.of("host_oom")) and not log.lone_silent
            else failure_signal._replace(basis="inferred")
        )
    elif crashes := log.not_after(log.of("crash"), [*log.time_outs, *log.of("size_mismatch")]):
        yield said("crash", crashes, ranks_of(crashes))


def echoes(log: Log) -> Iterator[FailureSignal]:
    """The launcher's "Root Cause" is only the first process that it saw end, so it is named and not blamed."""
    if log.of("timeout", "gloo_timeout", "counters", "barrier_reached", "dump_signal") or log.errors("wait"):
        yield FailureSignal("timed_out")
    if events := log.of("remote_error"):
        group = {events[0].values.get("guid", "?")} - {DEFAULT_GROUP}
        yield FailureSignal(
            "remote_error", [Fact("remote_error", names=list(group), events=events)], waiting=ranks_of(events)
        )
    outside = [*log.of("preempted", "signalled"), *(event for event in log.of("cancelled") if "why" in event.values)]
    from_within = after_a_failed_task(log)
    outside = [event for event in outside if event not in from_within]
    lost = [*log.of("peer_gone", "key_timeout"), *log.errors("peer", "network")]
    if events := log.not_after(log.of("worker_lost"), [*outside, *lost]):
        yield said("worker_lost", events[:1], ranks_of(events[:1]))
    if log.not_after(lost, outside):
        yield FailureSignal("lost_peer")
    if events := log.errors("nccl"):
        yield nccl_failed(
            error_of(events[0], whole=True), ranks_of(events), events[:2], log.of("nccl_last", "nccl_warning")
        )
    if events := [event for event in log.errors("launcher") if not is_launcher(event.stack)]:
        error = error_of(events[0])
        known = [advice(error)] * (reason_of(error) != "died")
        yield FailureSignal(
            "relayed", [Fact("relayed", error=error, events=events[:1]), *(known or [Fact("no_reason")])]
        )
    if events := [event for event in log.of("cut_off") if "last" in event.values]:
        yield said("cut_off", events)
    if exits := [event for event in log.of("exit") if event.number("status")]:
        status = exits[0].number("status") or 0
        facts = [Fact("ended", ranks_of(exits[:1]), number=status, events=exits), Fact("no_reason")]
        facts += [Fact("watchdog_abort")] * (status == ABORTED)
        yield FailureSignal("exit_status" if status > 0 else "exit_signal", facts)
