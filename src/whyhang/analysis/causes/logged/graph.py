"""Counters and stacks from logs, put to the wait graph.

The graph takes what it is given for a snapshot. A log is none: its ranks were ended afterwards, and many are left out
of it. So the graph gets the waits alone, and only answers that rest on something seen are kept.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from whyhang.analysis.causes import words
from whyhang.analysis.causes.logged import calls
from whyhang.analysis.causes.logged.facts import RERUN, TAKE_STACKS, Claim, Log, quoted
from whyhang.analysis.causes.logged.silence import COALESCED, NO_P2P
from whyhang.analysis.diagnose import find_causes
from whyhang.analysis.job import Job, trainer_of
from whyhang.analysis.stacks import RENDEZVOUS, has, in_backward, in_loader_worker, operation_in, own_frame
from whyhang.model.code import Stack
from whyhang.model.diagnosis import Cause, Finding, weakest
from whyhang.model.evidence import Evidence
from whyhang.model.history import History, Quote
from whyhang.model.process import Process
from whyhang.model.ranks import name_ranks

_NAMED_CAUSES = ("dataloader", "blocked_io", "lock_deadlock", "exit_hang")
_MAX_QUOTES = 3
_MAX_UNSEEN = 1 << 15
"""The graph has a node for every rank below the highest, and a garbled number can be very high."""
# A live job shows these by its system calls. Innermost file, what it waits for, what to try.
_BLOCKING_FILES = (
    (
        "file_baton.py",
        "the lock file of an extension that is built on first use",
        "If no other process is building it, a killed run left it behind: delete the `lock` file under {extensions}.",
    ),
    ("filelock/_api.py", "a lock file", "Find who holds the lock; if it is a dead run's, delete the file."),
    ("subprocess.py", "a child process or its pipe", "Read the child's output while it runs, and give it a timeout."),
    ("socket.py", "a socket", "See whether the other end answers, and give the call a timeout."),
    ("ssl.py", "a socket", "See whether the other end answers, and give the call a timeout."),
)


def _causes(processes: Iterable[Process]) -> tuple[Finding, ...]:
    waits = tuple(replace(process, state="unknown", exit=None, errors=()) for process in processes)
    if any((process.rank or 0) > len(waits) + _MAX_UNSEEN for process in waits):
        return ()
    return find_causes(Evidence("logs", tuple(replace(process, world_size=None) for process in waits)))


def _quotes(quotes: Iterable[Quote | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(quoted(quote) for quote in quotes if quote))[:_MAX_QUOTES]


def from_counters(log: Log) -> Iterator[Claim]:
    timed_out = bool(log.of("timeout"))
    # NCCL's own lines number the collectives differently from torch.
    histories = {
        p.rank: p.history
        for p in log.evidence.processes
        if p.rank is not None and p.history and p.history.completion_known == timed_out
        if not any(pending.call.op == COALESCED for pending in p.history.pending)
        if p.history.pending or p.rank not in log.waiting
    }
    for finding in _causes(Process(rank, history=history) for rank, history in histories.items()):
        culprits, waiting = finding.culprit_ranks, finding.waiting_ranks
        if finding.cause == "collective_mismatch" and finding.divergence:
            if timed_out and (log.of("folded") or len(waiting) < 2 * len(culprits)):
                finding = replace(finding, culprit_ranks=())
        elif not culprits or not all(rank in histories and histories[rank].groups for rank in culprits):
            continue
        elif finding.cause == "rank_stuck":
            finding = replace(finding, next_steps=(TAKE_STACKS, "If it has long work of its own, raise the timeout."))
        elif finding.cause == "gpu_fault" and len(culprits) == 1 and len(histories) > 2:
            finding = replace(finding, confidence="possible")
        else:
            continue
        shown = [histories[rank] for rank in (*culprits[:1], *waiting[:2], *histories)[:8] if rank in histories]
        quotes = _quotes((history.pending or history.groups)[0].quote for history in shown)
        said = _pending(histories) if timed_out else calls.describe(log, finding.divergence)
        # Without a time-out, a rank that is behind may only have written its log later.
        hung = timed_out or finding.cause == "collective_mismatch"
        finding = replace(
            finding,
            confidence=weakest(finding.confidence, "likely" if hung else "possible"),
            evidence=(*said, *quotes),
            next_steps=(*finding.next_steps, RERUN),
        )
        yield Claim("hung" if hung else "unknown", finding)
        return


def _pending(histories: dict[int, History]) -> list[str]:
    alike: dict[str, list[int]] = {}
    for rank, history in histories.items():
        if first := next(iter(history.pending), None):
            at = own_frame(first.call.stack)
            text = f"timeout in {words.describe_call(first.call)}" + (f", collective {first.seq}" if first.seq else "")
            text += f", at {at.place} {at.function}" if at else ""
        else:
            text = f"enqueued up to collective {history.groups[0].issued}, completed {history.groups[0].completed}"
        alike.setdefault(text, []).append(rank)
    crowded = sorted(alike.items(), key=lambda pair: -len(pair[1]))[: words.MAX_GROUPS]
    return [f"{words.sentence(name_ranks(ranks))}: {text}." for text, ranks in crowded]


def _stack(process: Process) -> Stack:
    thread = trainer_of(process)
    return thread.stack if thread else ()


def _operation(process: Process) -> str | None:
    stack = _stack(process)
    if has(stack[:2], "cuda/__init__.py", "synchronize") or has(stack[:2], "cuda/streams.py", "synchronize"):
        return "a wait for its GPU"
    if has(stack[:2], "distributed/rendezvous.py") or has(stack[:2], "distributed_c10d.py", "_store_based_barrier"):
        return operation_in(stack) or "init_process_group"
    return operation_in(stack) or ("backward" if in_backward(stack) else None)


def _dumped(log: Log) -> list[Process]:
    if not log.of("thread") and not log.errors("interrupt"):
        return []
    return [p for p in log.evidence.processes if p.threads and not in_loader_worker(_stack(p))]


def _name(processes: list[Process]) -> str:
    if all(process.rank is not None for process in processes):
        return name_ranks(process.rank or 0 for process in processes)
    if len(processes) > 1:
        return f"{len(processes)} processes"
    return processes[0].label if processes[0].pid else "one process"


def _describe(processes: list[Process]) -> list[str]:
    """One line for each place, the most crowded first."""
    places: dict[Stack, list[Process]] = {}
    for process in processes:
        places.setdefault(_stack(process), []).append(process)
    job, lines = Job(Evidence("logs")), []
    for stack, there in sorted(places.items(), key=lambda place: -len(place[1]))[: words.MAX_GROUPS]:
        quote = there[0].threads[0].quote
        source = f"{quote.file}:{quote.line}: " if quote else ""
        operation = f" in {_operation(there[0])}," if _operation(there[0]) else ""
        lines.append(f"{source}{_name(there)}{operation} at {words.chain(job, stack)}.")
    return lines


def odd_stack(log: Log) -> Iterator[Claim]:
    """A process that is blocked on something other than its peers."""
    dumped = _dumped(log)
    waiting = [p for p in dumped if _operation(p) or p.rank in log.waiting]
    rest = [p for p in dumped if not (_operation(p) or p.rank in log.waiting)]
    alike: dict[Stack, list[Process]] = {}
    for process in rest:
        alike.setdefault(_stack(process), []).append(process)
    for there in sorted(alike.values(), key=len)[: words.MAX_GROUPS]:
        if finding := _blocked(log, there[0]):
            everyone = len(there) == len(dumped) > 1
            yield _blame(log, finding, there, waiting, blame=not everyone)
            return
    # A rank that waits for NCCL may stand on any line that touches its GPU, so ranks on one line are taken to wait.
    lone = [there[0] for there in alike.values() if len(there) == 1]
    others = [process for process in dumped if lone and process is not lone[0]]
    if len(lone) == 1 and others and (len(alike) == 1 or (len(alike) == 2 and not waiting)):
        finding = next(iter(_causes(lone)), None)
        if finding and (lone[0].rank is not None or not log.time_outs):
            sure = waiting and not lone[0].uses_gpu and len(others) > 1
            steps = ("Take its stack again: if it moves, it is slow and not stuck.", RERUN)
            finding = replace(
                finding, cause="rank_stuck", confidence="likely" if sure else "possible", next_steps=steps
            )
            yield _blame(log, finding, lone, others, blame=True)


def _blocked(log: Log, process: Process) -> Finding | None:
    stack = _stack(process)
    for file, what, step in _BLOCKING_FILES:
        if has(stack[:2], file):
            folder = next((e.values.get("folder") for e in log.of("extensions_root")), "~/.cache/torch_extensions")
            summary = f"{words.sentence(_name([process]))} waits for {what}."
            steps = (step.format(extensions=folder),)
            return Finding("blocked_io", "likely", summary, stuck_at=words.place_of(stack), next_steps=steps)
    if has(stack[:1], "logging/__init__.py", "acquire"):
        summary = f"{words.sentence(_name([process]))} waits for a lock of the logging module."
        steps = (
            "A fork or a signal handler may have left it held: start workers with `spawn`, and log in no handler.",
        )
        return Finding("lock_deadlock", "possible", summary, stuck_at=words.place_of(stack), next_steps=steps)
    finding = next((finding for finding in _causes([process]) if finding.cause in _NAMED_CAUSES), None)
    if finding and finding.cause == "dataloader":
        workers = (_stack(p) for p in log.evidence.processes if in_loader_worker(_stack(p)))
        steps = ("Take the stacks of its workers, or rerun with num_workers=0 to see where loading stops.",)
        at = next(filter(None, map(own_frame, workers)), None)
        return replace(finding, went_wrong_at=at, next_steps=steps)
    return finding


def _blame(log: Log, finding: Finding, blocked: list[Process], waiting: list[Process], *, blame: bool) -> Claim:
    summary = finding.summary
    if len(blocked) > 1:
        summary += f" The same holds for {_name(blocked)} in all."
    if waiting:
        summary += f" {words.sentence(_name(waiting))} seem{'s' * (len(waiting) == 1)} to wait for it."
    culprits = tuple(p.rank for p in blocked if p.rank is not None and blame)
    finding = replace(
        finding,
        confidence=weakest(finding.confidence, "likely" if waiting or log.of("thread") else "possible"),
        summary=summary,
        culprit_ranks=culprits,
        waiting_ranks=tuple(sorted({*(p.rank for p in waiting if p.rank is not None), *log.waiting} - set(culprits))),
        evidence=(*_describe(blocked), *finding.evidence[1:], *_describe(waiting)),
    )
    return Claim("hung", finding)


def waiting_stacks(log: Log) -> Iterator[Claim]:
    """Stacks that show no one holding the others up."""
    if not (dumped := _dumped(log)):
        return
    operations = Counter(filter(None, map(_operation, dumped)))
    first = next(filter(_operation, dumped), dumped[0])
    name, collectives = words.sentence(_name(dumped)), set(operations) - {"backward", "a wait for its GPU"}
    cause: Cause = "unknown"
    steps: tuple[str, ...] = (TAKE_STACKS, RERUN)
    culprits: tuple[int, ...] = ()
    if has(_stack(first), "parallel/parallel_apply.py"):
        summary = f"{name}: DataParallel's parallel_apply waits for its replica threads, of which one may have raised."
        steps = ("Try a smaller batch: the error is often out of memory.", NO_P2P, *steps)
    elif not operations:
        summary = f"{name}: the stack shows no wait that is known to block. It may have been working."
    elif set(operations) <= RENDEZVOUS:
        cause, summary = "rendezvous", f"{name}: waiting in {next(iter(operations))} for ranks that do not connect."
        steps = ("Check that every rank starts, with the same MASTER_ADDR, MASTER_PORT and world size.", *steps)
    elif len(collectives) > 1 or (len(operations) > 1 and collectives and operations.total() == len(dumped)):
        cause, summary = "collective_mismatch", f"{name}: waiting in different calls ({', '.join(operations)})."
        odd = next((f for f in _causes(dumped) if f.cause == cause and len(f.culprit_ranks) == 1), None)
        culprits = odd.culprit_ranks if odd and len(odd.waiting_ranks) > 1 and len(dumped) == log.size else ()
    elif len(dumped) > 1 and len(dumped) >= (log.size or 0) and len({_stack(process) for process in dumped}) == 1:
        cause = "transport" if collectives else "unknown"
        summary = f"{name}: all wait in the same {next(iter(operations))}. A link is broken, or they are out of step."
        steps = (NO_P2P, *steps)
    else:
        summary = (
            f"{name}: in {' or '.join(operations)}, so probably waiting for a peer."
            " Only the other ranks' stacks can say which."
        )
    at = words.place_of(_stack(first))
    finding = Finding(cause, "possible", summary, culprits, (), None, at, tuple(_describe(dumped)), steps)
    yield Claim("hung" if operations or has(_stack(first), "parallel/parallel_apply.py") else "unknown", finding)
