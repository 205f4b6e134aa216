"""Errors that were caught or parked, and that explain what the wait graph found."""

from whyhang.analysis.live.causes.actors import left_idle
from whyhang.analysis.live.causes.candidates import Candidate, held_up, is_cut_off
from whyhang.analysis.live.graph import RootCause
from whyhang.analysis.live.states.endings import on_its_way_out
from whyhang.knowledge.errors import role_of
from whyhang.knowledge.reasons import is_out_of_memory
from whyhang.knowledge.stacks import own_code, own_frame, place_of, stack_of
from whyhang.model import Block, Error, Fact, Frame, Job, Process, State

_RECENT_S = 10.0
_WOKEN_BY_OTHERS = frozenset({"signal", "lock", "poll", "loader", "pipe", "join", "awaits", "event_loop"})


def with_errors(job: Job, root_cause: RootCause, candidate: Candidate) -> Candidate:
    """The clue as a `swallowed_exception`, if an error aborted what the others are waiting for."""
    handled = _being_handled(root_cause)
    if held_up_errors := [pair for pair in handled if _is_the_cause(job, candidate, handled, *pair)]:
        return _swallowed(job, root_cause, candidate, held_up_errors, "error_held_up")
    for process, error in handled[:1]:
        ranks = [process.rank] if process.rank is not None else []
        candidate = candidate._replace(
            facts=[*candidate.facts, Fact("handling", ranks, error=error, stack=error.stack)]
        )
    if idle := left_idle(root_cause):
        parked = ((node.process, e) for node in idle if node.process for e in node.process.errors if e.fate == "parked")
        found = [(process, error) for process, error in parked if (error.time or 0) >= _stall_began(job)]
        return _swallowed(job, root_cause, _bare(candidate), found, "error_in_reference") if found else candidate
    if candidate.cause in ("collective_mismatch", "uneven_work", "group_cycle"):
        found = _skipped_by_error(job, root_cause, candidate)
    elif candidate.cause in ("rank_stuck", "lock_deadlock", "dataloader", "blocked_io"):
        found = _abandoned_by_error(job, root_cause)
    else:
        return candidate
    if not found:  # The allocator knows of errors that no hook saw.
        ranks = [rank for rank in candidate.suspects if rank in job.ranks and job.ranks[rank].out_of_memory_count]
        counts = [Fact("allocator", ranks, number=job.ranks[rank].out_of_memory_count) for rank in ranks[:1]]
        return candidate._replace(facts=[*counts, *candidate.facts])
    return _swallowed(job, root_cause, candidate, found, f"error_{found[0][1].fate}")


def _being_handled(root_cause: RootCause) -> list[tuple[Process, Error]]:
    """By the threads at the bottom and on the way to it. What torch says of a peer explains nothing."""
    threads = {
        id(n.thread): (n.process, n.thread) for n in (*root_cause.path, *root_cause.nodes) if n.process and n.thread
    }
    found = [(p, e) for p, thread in threads.values() for e in p.errors if e.during and e.ident == thread.ident]
    return [(process, error) for process, error in found if role_of(error) == "own"]


def _is_the_cause(
    job: Job, candidate: Candidate, handled: list[tuple[Process, Error]], process: Process, error: Error
) -> bool:
    """A handler may well wait, or make collectives, if all ranks run it. It is at fault where it parts them."""
    if on_its_way_out(job, error):
        return candidate.cause != "busy_loop"
    are_parted = candidate.cause in ("collective_mismatch", "uneven_work", "group_cycle") and len(handled) < len(
        job.ranks
    )
    return are_parted and (process.rank in candidate.suspects or (not candidate.suspects and len(handled) == 1))


def _swallowed(
    job: Job, root_cause: RootCause, candidate: Candidate, found: list[tuple[Process, Error]], fate: str
) -> Candidate:
    error = found[0][1]
    ranks = sorted({rank for p, _ in found if (rank := job.rank_of(p)) is not None})
    frame, block = (None if error.during else _handler(job, error)) or (None, None)
    process = found[0][0]
    owner = [State("process", process, rank=job.rank_of(process))] * (process.rank is None and not process.step)
    facts = [Fact("had_error", () if owner else ranks, states=owner, error=error)]
    facts += [Fact("out_of_memory")] * is_out_of_memory(error)
    facts += [Fact(fate), *held_up(root_cause, ranks)]
    times = error.count if error.count > 1 else None
    facts.append(Fact("origin", error=error, stack=error.stack, at=frame, block=block, number=times))
    facts.append(Fact("evidence_of", parts=candidate.facts))
    candidate = candidate._replace(
        involved=(*candidate.involved, *candidate.suspects), went_wrong_at=place_of(error.stack), branch=None
    )
    return candidate._replace(cause="swallowed_exception", facts=facts, suspects=ranks)


def _handler(job: Job, error: Error) -> tuple[Frame, Block] | None:
    frames = own_code(error.stack) if error.fate == "caught" else ()
    frames = frames[frames.index(error.caught_at) :] if error.caught_at in frames else frames
    return next(((f, block) for f in frames for block in job.source(f).blocks if block.kind == "try"), None)


def _skipped_by_error(job: Job, root_cause: RootCause, candidate: Candidate) -> list[tuple[Process, Error]]:
    """An error that only some ranks had, whose handler can pass over a collective that the others are in."""
    ranks = {*candidate.suspects, *candidate.involved}
    processes = [job.ranks[rank] for rank in sorted(ranks) if rank in job.ranks]
    counts: dict[tuple[str, Frame | None], dict[int | None, int]] = {}
    for process in processes:
        for error in process.errors:
            counts.setdefault((error.type, own_frame(error.stack)), {})[process.rank] = error.count
    calls = {frame for waiter in root_cause.waiters for frame in own_code(stack_of(waiter))}
    if candidate.went_wrong_at:
        calls.add(candidate.went_wrong_at)
    found = []
    for process in processes:
        for error in process.errors:
            seen = counts[error.type, own_frame(error.stack)]
            if error.fate != "caught" or (len(seen) == len(processes) and error.count == min(seen.values())):
                continue
            if is_out_of_memory(error) or (process.rank in candidate.suspects and _covers(job, error, calls)):
                found.append((process, error))
    blamed = [pair for pair in found if pair[0].rank in candidate.suspects]
    # An error on a rank that did nothing else wrong counts only where nobody else could be named.
    return sorted(blamed or ([] if candidate.suspects else found), key=lambda pair: -(pair[1].time or 0))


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


def _abandoned_by_error(job: Job, root_cause: RootCause) -> list[tuple[Process, Error]]:
    """An error that ended the thread or task which the bottom would have been woken by."""
    nodes = [n for n in root_cause.threads if n.kind in _WOKEN_BY_OTHERS or n.wait.variety == "torch_future"]
    lonely = [node for node in root_cause.threads if is_cut_off(node)]
    processes = {id(p): p for n in nodes if n.process for p in (n.process, *job.children(n.process))}
    hosts = {node.process.host for node in lonely if node.process}
    processes |= {id(p): p for p in job.processes if p.host in hosts and p.rank is None and p.state == "exited"}
    began = _stall_began(job)
    found = [
        (process, error)
        for process in processes.values()
        for error in process.errors
        if (process.rank is None or any(node.process is process for node in nodes))
        and (error.fate != "fatal" or process.state == "exited")
        and (
            (error.fate in ("ended_thread", "ended_task", "fatal") and (process.probed or bool(lonely)))
            or ((error.time or 0) >= began and _may_have_abandoned(process, error))
        )
    ]
    return sorted(found, key=lambda pair: (not is_out_of_memory(pair[1]), -(pair[1].time or 0)))


def _stall_began(job: Job) -> float:
    stall, now = job.evidence.stall, job.evidence.taken_at
    return now - stall.quiet_for_s - _RECENT_S if stall and now else 0


def _bare(candidate: Candidate) -> Candidate:
    """Without its own account of what happened."""
    return candidate._replace(facts=candidate.facts[1:])


def _may_have_abandoned(process: Process, error: Error) -> bool:
    thread_is_gone = error.ident not in {thread.ident for thread in process.threads}
    return error.fate != "caught" or is_out_of_memory(error) or (thread_is_gone and bool(own_frame(error.stack)))
