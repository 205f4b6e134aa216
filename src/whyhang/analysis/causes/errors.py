"""Errors that were caught or parked, and that explain what the wait graph found."""

import re

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job
from whyhang.analysis.stacks import own_code, own_frame
from whyhang.model.code import Block, Frame
from whyhang.model.diagnosis import Finding
from whyhang.model.process import Error, Process
from whyhang.model.ranks import name_ranks

_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|MemoryError|ALLOC_FAILED", re.I)
_FATES = {
    "caught": "caught the error and went on without the others",
    "parked": "the error was stored and never raised, so others wait for what it cut short",
    "ended_thread": "the error ended a thread that others wait for",
    "fatal": "the error ended a child process that others wait for",
}
_RECENT_S = 10.0


def blame_errors(job: Job, bottom: Bottom, finding: Finding) -> Finding:
    """The finding as a `swallowed_exception`, if an error aborted what the others are waiting for."""
    if finding.cause in ("collective_mismatch", "uneven_work", "group_cycle"):
        suspects = _skipped_by_error(job, bottom, finding)
    elif finding.cause in ("rank_stuck", "lock_deadlock", "dataloader", "blocked_io"):
        suspects = _abandoned_by_error(job, bottom)
    else:
        return finding
    if not suspects:
        return _with_allocator_counts(job, finding)
    error = suspects[0][1]
    ranks = tuple(sorted({rank for p, _ in suspects if (rank := job.rank_of(p)) is not None}))
    who = name_ranks(ranks) if ranks else "the job"
    at, handler = words.place_of(error.stack), _handler(job, error)
    evidence = f"{error.type} ({_gist(error.message, 240)}) was raised at {words.chain(job, error.stack)}"
    evidence += f", in {error.thread}" if error.thread and error.thread != "MainThread" else ""
    evidence += f", and caught by the `try` at {handler[0].basename}:{handler[1].line}" if handler else ""
    evidence += f" ({error.count} times)." if error.count > 1 else "."
    return replace(
        finding,
        cause="swallowed_exception",
        summary=_summary(who, error) + words.held_up(bottom.waiters, ranks),
        culprit_ranks=ranks,
        waiting_ranks=tuple(sorted({*finding.waiting_ranks, *finding.culprit_ranks} - set(ranks))),
        went_wrong_at=at,
        evidence=(evidence, *finding.evidence),
        next_steps=_remedies(error),
        source=words.excerpt(job, at),
    )


def _summary(who: str, error: Error) -> str:
    what = "ran out of memory" if _is_out_of_memory(error) else f"had {error.type} ({_gist(error.message, 90)})"
    return f"{words.sentence(who)} {what}, and {_FATES[error.fate]}."


def _gist(message: str, limit: int) -> str:
    return words.clip(re.sub(r"^\[enforce fail at [^\]]*\][^.]*\.\s*", "", message).rstrip("."), limit)


def _is_out_of_memory(error: Error) -> bool:
    return bool(_OUT_OF_MEMORY.search(f"{error.type} {error.message}"))


def _handler(job: Job, error: Error) -> tuple[Frame, Block] | None:
    frames = own_code(error.stack) if error.fate == "caught" else ()
    frames = frames[frames.index(error.caught_at) :] if error.caught_at in frames else frames
    return next(((f, block) for f in frames for block in job.source(f).blocks if block.kind == "try"), None)


def _skipped_by_error(job: Job, bottom: Bottom, finding: Finding) -> list[tuple[Process, Error]]:
    """An error that only some ranks had, whose handler can pass over a collective that the others are in."""
    ranks = {*finding.culprit_ranks, *finding.waiting_ranks}
    processes = [job.ranks[rank] for rank in sorted(ranks) if rank in job.ranks]
    counts: dict[tuple[str, Frame | None], dict[int | None, int]] = {}
    for process in processes:
        for error in process.errors:
            counts.setdefault((error.type, own_frame(error.stack)), {})[process.rank] = error.count
    calls = {frame for waiter in bottom.waiters for frame in own_code(words.stack_of(waiter))}
    if finding.went_wrong_at:
        calls.add(finding.went_wrong_at)
    found = []
    for process in processes:
        for error in process.errors:
            seen = counts[error.type, own_frame(error.stack)]
            if error.fate != "caught" or (len(seen) == len(processes) and error.count == min(seen.values())):
                continue
            if _is_out_of_memory(error) or (process.rank in finding.culprit_ranks and _covers(job, error, calls)):
                found.append((process, error))
    blamed = [pair for pair in found if pair[0].rank in finding.culprit_ranks]
    # An error on a rank that did nothing else wrong counts only where nobody else could be named.
    return sorted(blamed or ([] if finding.culprit_ranks else found), key=lambda pair: -(pair[1].time or 0))


def _covers(job: Job, error: Error, calls: set[Frame]) -> bool:
    handler = _handler(job, error)
    if handler is None:
        return False
    frame, block = handler
    for call in calls:
        snippet = job.source(call)
        passed_over = any(b.kind == "except" and block.line < b.line <= block.end + 1 for b in snippet.bypasses)
        if call.file == frame.file and (block in snippet.blocks or passed_over):
            return True
    return False


def _abandoned_by_error(job: Job, bottom: Bottom) -> list[tuple[Process, Error]]:
    """An error that ended the thread or task which the bottom would have been woken by."""
    nodes = [node for node in bottom.threads if node.kind in ("signal", "lock", "poll", "loader", "pipe", "join")]
    processes = {id(p): p for n in nodes if n.process for p in (n.process, *job.children(n.process))}
    stall, now = job.evidence.stall, job.evidence.taken_at
    began = now - stall.quiet_for_s - _RECENT_S if stall and now else 0
    found = [
        (process, error)
        for process in processes.values()
        for error in process.errors
        if (process.rank is None or any(node.process is process for node in nodes))
        and (error.fate != "fatal" or process.state == "exited")
        and (
            error.fate in ("ended_thread", "fatal")
            or ((error.time or 0) >= began and _may_have_abandoned(process, error))
        )
    ]
    return sorted(found, key=lambda pair: (not _is_out_of_memory(pair[1]), -(pair[1].time or 0)))


def _may_have_abandoned(process: Process, error: Error) -> bool:
    thread_is_gone = error.ident not in {thread.ident for thread in process.threads}
    return error.fate != "caught" or _is_out_of_memory(error) or (thread_is_gone and bool(own_frame(error.stack)))


def _with_allocator_counts(job: Job, finding: Finding) -> Finding:
    """The allocator knows of errors that no hook saw."""
    ranks = [rank for rank in finding.culprit_ranks if rank in job.ranks and job.ranks[rank].out_of_memory_count]
    if not ranks:
        return finding
    count = job.ranks[ranks[0]].out_of_memory_count
    line = f"The CUDA allocator of {name_ranks(ranks)} has run out of memory ({count} times), and the job went on."
    return replace(finding, evidence=(line, *finding.evidence))


def _remedies(error: Error) -> tuple[str, ...]:
    steps = ["Use less memory at that line: a smaller batch, or a cap on the longest input."] * _is_out_of_memory(error)
    if error.fate == "caught":
        steps.append(
            "Let the error end the job, or have all ranks agree to skip the step with an all_reduce of a flag."
        )
    else:
        steps.append("Fix that error, and give the wait a time-out so that the next one is raised.")
    return tuple(steps)
