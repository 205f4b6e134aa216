"""Ranks that failed by themselves: their own errors, and what the launcher says of their ends."""

import re
import signal
from collections.abc import Iterator

from whyhang.analysis.causes.logged.facts import ALL_LOGS, RERUN, Claim, Log, lone_silent, number, ranks_of, who
from whyhang.analysis.causes.machine import cite
from whyhang.model.code import Frame, user_frame
from whyhang.model.diagnosis import Cause, Confidence, Finding
from whyhang.model.evidence import Event

_HOST_MEMORY = (
    "Confirm that the host ran out of memory: `dmesg -T | grep -i 'killed process'`, or `sacct -o JobID,State,MaxRSS`.",
    "Ask for more memory, or use less: fewer DataLoader workers, less offloading, one copy of the model at load time.",
)
_SIGNAL_STEPS = {
    -signal.SIGKILL: _HOST_MEMORY,
    -signal.SIGBUS: ("Check that shared memory is not full (`df -h /dev/shm`); in Docker, raise --shm-size.",),
}
_MOSTLY_MEMORY = " from outside; that is mostly the OOM killer, when the host runs out of memory"
_NATIVE_CRASH = "Rerun with PYTHONFAULTHANDLER=1, which prints the Python stack of a crash in native code."
_CRASHES = (-signal.SIGKILL, -signal.SIGBUS, -signal.SIGSEGV, -signal.SIGILL, -signal.SIGFPE)


def own_failures(log: Log) -> Iterator[Claim]:
    """Only what comes before the first time-out or the launcher's clean-up: the rest follows from those."""
    aftermath = [*log.time_outs, *log.of("stopped", "signalled", "cancelled"), *log.interrupts]
    errors = log.errors("own")
    relayed = [event for event in errors if "index" in event.values or "rank" in event.values]
    errors = log.not_after(errors, aftermath) or log.not_after(relayed, log.time_outs)
    said = log.not_after(log.of("loader_died", "loader_timeout", "out_of_memory", "cuda_error"), aftermath)
    if loader := [event for event in said if event.kind.startswith("loader")]:
        yield _loader(log, loader)
    # A rank that goes on to wait like all the others got past its error, unless that was in the middle of a step.
    errors = [event for event in errors if event.rank not in log.waiting]
    if said := [event for event in said if not event.kind.startswith("loader")]:
        yield _raised(log, [event for event in said if event.kind == said[0].kind], errors)
    elif errors and not loader:
        yield _raised(log, [e for e in errors if e.values.get("type") == errors[0].values.get("type")], errors)
    yield from _killed(log)


def _loader(log: Log, events: list[Event]) -> Claim:
    died = events[0].kind == "loader_died"
    ranks = ranks_of(events)
    steps = ["Rerun with num_workers=0, which shows the worker's error or stack in the main process."]
    if died:
        steps.append("Workers are mostly killed for memory: lower num_workers, and check `df -h /dev/shm` and `dmesg`.")
    summary = f"A DataLoader worker{f' of {who(ranks).lower()}' if ranks else ''} {'died' if died else 'timed out'}."
    finding = Finding("dataloader", "likely", summary, ranks, evidence=cite(events), next_steps=tuple(steps))
    return Claim("failed" if died else "hung", finding)


def _raised(log: Log, events: list[Event], errors: list[Event]) -> Claim:
    first = events[0]
    lines = {event.quote and (event.quote.file, event.quote.line) for event in events}
    raised = [e for e in errors if e.quote and (e.quote.file, e.quote.line) in lines]
    ranks = ranks_of([*events, *raised]) or _sole_failures(log)
    what, cause, steps = _describe(first)
    waiting = tuple(sorted(log.waiting - set(ranks)))
    ends = [
        e for e in log.of("exit") if e.rank in ranks and number(e, "status") not in (-signal.SIGTERM, -signal.SIGKILL)
    ]
    lived_on = ranks_of(log.of("stopped", "dump_signal")) + tuple(log.waiting)
    fatal = first.kind == "cuda_error" or any("uncaught" in event.values for event in raised)
    caught = not fatal and (bool(set(ranks) & set(lived_on)) or not (raised or ends) or "thread" in first.values)
    confidence: Confidence = "likely"
    if caught and log.time_outs:
        cause = "swallowed_exception"
        summary = f"{who(ranks)} {what} and carried on, and {who(waiting, 'the others').lower()} timed out waiting."
        steps = ("Do not skip a step on one rank alone: let the error end the job, or have all ranks skip it.", *steps)
        confidence = "likely" if waiting and not log.waiting & set(ranks) else "possible"
        if not ranks and (ranks := lone_silent(log)):
            confidence = "possible"
            summary += f" {who(ranks)} alone reports no timeout, so it was probably that one."
    elif caught and not raised and not log.of("exit"):
        cause, confidence = "swallowed_exception", "possible"
        summary = f"{who(ranks)} {what}, and no progress follows. If it skipped a step alone, the others wait for it."
        steps = (RERUN, *steps)
    else:
        summary = f"{who(ranks)} {what}." + (f" {who(waiting)} then waited for it in vain." if waiting else "")
    if len(ranks) > 1 and len(ranks) >= (log.size or 0):
        summary, ranks = f"Every rank in the log {what}, so no one rank is to blame.", ()
    evidence = (*cite(events, 2), *cite(ends or log.of("exit"), 1), *cite(log.time_outs, 1))
    finding = Finding(
        cause, confidence, summary, ranks, waiting, _place(log, raised), evidence=evidence, next_steps=steps
    )
    return Claim("unknown" if confidence == "possible" else "failed", finding)


def _describe(event: Event) -> tuple[str, Cause, tuple[str, ...]]:
    if event.kind == "out_of_memory":
        return "ran out of memory on the GPU", "rank_died", ("Lower the batch size or the longest input.",)
    if event.kind == "cuda_error":
        reason = event.values.get("reason", "")
        steps = (
            "Rerun with CUDA_LAUNCH_BLOCKING=1: CUDA reports errors late, so the line that raised is not the cause.",
            "Look for Xid lines in `dmesg -T`. If it is always the same GPU, suspect that GPU.",
        )
        bug = "assert" in reason or "invalid" in reason
        return f"hit a CUDA error ({reason})", "rank_died" if bug else "gpu_fault", steps
    message = event.values.get("message", "")
    step = "Fix that error; what the other ranks and the launcher print follows from it."
    if "finished reduction" in message:
        step = "Some parameters got no gradient: use them all in the loss, or pass find_unused_parameters=True to DDP."
    return f"raised {event.values.get('type')}{f' ({message[:160]})' if message else ''}", "rank_died", (step,)


def _place(log: Log, raised: list[Event]) -> Frame | None:
    quotes = {event.quote for event in raised[:1]}
    stacks = (error.stack for process in log.evidence.processes for error in process.errors if error.quote in quotes)
    return user_frame(next(stacks, ()))


def _sole_failures(log: Log) -> tuple[int, ...]:
    """Whose an unlabelled error is. Where some errors are echoes, the launcher's list cannot tell."""
    failed = ranks_of(event for event in log.of("exit") if (number(event, "status") or 0) > 0)
    echoes = log.time_outs or log.of("peer_gone") or log.errors("peer", "nccl", "rendezvous")
    return () if echoes else failed


def _killed(log: Log) -> Iterator[Claim]:
    exits = log.of("exit")
    by_launcher = {event.values.get("pid") for event in log.of("stopped", "forced")} - {None}
    crashed = [e for e in exits if number(e, "status") in _CRASHES and e.values.get("pid") not in by_launcher]
    # Slurm and mpirun end the survivors with KILL.
    others = [e for e in exits if number(e, "status") not in _CRASHES]
    crashed = [
        *log.not_after([e for e in crashed if "tasks" not in e.values], [*log.time_outs, *log.of("signalled")]),
        *log.not_after([e for e in crashed if "tasks" in e.values], [*log.time_outs, *log.of("cancelled"), *others]),
    ]
    pids = {event.values.get("pid") for event in exits}
    # Slurm reports a kill for memory only when the step ends.
    memory = log.of("host_oom") + [
        event
        for event in log.of("kernel_oom")
        if event.values.get("pid") in pids or re.match("python|pt_|ray::", event.values.get("name", ""))
    ]
    if crashed:
        status = number(crashed[0], "status") or 0
        crashed = [event for event in crashed if number(event, "status") == status]
        summary = f"{_subject(crashed)} {_ending(status)}"
        if status == -signal.SIGKILL:
            summary += " when the host ran out of memory" if memory else _MOSTLY_MEMORY
        ranks = ranks_of(crashed)
        finding = Finding(
            "rank_died", "likely", summary + ".", ranks, tuple(sorted(log.waiting - set(ranks))),
            evidence=(*cite(crashed), *cite(memory, 2)), next_steps=_SIGNAL_STEPS.get(status, (_NATIVE_CRASH,)),
        )  # fmt: skip
        yield Claim("failed", finding)
    elif memory:
        summary = "The host ran out of memory, and the kernel's OOM killer ended a process with SIGKILL."
        confidence: Confidence = "likely" if exits or log.of("host_oom") else "possible"
        if ranks := lone_silent(log):
            summary, confidence = (
                f"{summary} {who(ranks)} alone reports no wait, so it was probably that one.",
                "possible",
            )
        evidence = cite([*memory[:2], *(e for e in exits if "word" in e.values), *log.time_outs])
        yield Claim(
            "failed", Finding("rank_died", confidence, summary, ranks, evidence=evidence, next_steps=_HOST_MEMORY)
        )
    elif crashes := log.not_after(log.of("crash"), [*log.time_outs, *log.of("size_mismatch")]):
        ranks = ranks_of(crashes)
        summary = f"{who(ranks, 'A process')} crashed in native code."
        step = "Start from the library at the top of the stack that follows that line."
        yield Claim(
            "failed", Finding("rank_died", "likely", summary, ranks, evidence=cite(crashes), next_steps=(step,))
        )


def unexplained_exits(log: Log) -> Iterator[Claim]:
    """The launcher's "Root Cause" is only the first process that it saw end, so it is named and not blamed."""
    exits = [event for event in log.of("exit") if number(event, "status")]
    echoes = log.errors("nccl")
    if echoes:
        step = "Rerun with NCCL_DEBUG=INFO: its WARN lines say which call failed."
        summary = f"{who(ranks_of(echoes))} got an error from NCCL, which does not say where the fault lies."
        evidence = (*cite(log.of("nccl_warning"), 2), *cite(echoes, 2))
        yield Claim("failed", Finding("transport", "possible", summary, evidence=evidence, next_steps=(step,)))
    elif exits:
        status = number(exits[0], "status") or 0
        summary = f"{_subject(exits[:1])} {_ending(status)}, and the log does not say why."
        if status == -signal.SIGABRT:
            summary += " A rank that waited until its watchdog's timeout ends so, and is then a victim."
        steps = (f"The error is printed above the launcher's summary, or on another node. {ALL_LOGS}", RERUN)
        cause: Cause = "rank_died" if status > 0 else "unknown"
        yield Claim("failed", Finding(cause, "possible", summary, evidence=cite(exits), next_steps=steps))


def _subject(exits: list[Event]) -> str:
    values = exits[0].values
    local, tasks = values.get("local") or values.get("index"), values.get("tasks")
    where = f" on {exits[0].host}" if exits[0].host else ""
    return (
        who(ranks_of(exits), f"Local rank {local}" if local else f"Slurm task {tasks}" if tasks else "A rank") + where
    )


def _ending(status: int) -> str:
    if -status in set(signal.Signals):
        return f"was killed by {signal.Signals(-status).name} (exit code {status})"
    return f"exited with code {status}"
