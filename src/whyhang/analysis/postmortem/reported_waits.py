"""The waits that a log shows: pasted stacks, and the counters of collectives.

A log is no snapshot. Its ranks were ended afterwards, and many are left out of it, so only their waits are kept.
"""

from whyhang.analysis.event_log import Log
from whyhang.analysis.live.states.threads import wait_of
from whyhang.knowledge.stacks import has, in_backward, in_loader_worker, operation_in
from whyhang.model import Call, Job, Position, Process, Stack, State
from whyhang.model.states import GPU_WAIT

COALESCED = "coalesced"
"""A batch of calls, of any kind and size."""
SOME_COLLECTIVE = "a collective"
"""The operation of a rank that says it waited, where its stack does not say in what."""
_MAX_UNSEEN = 1 << 15
"""The graph has a node for every rank below the highest, and a garbled number can be very high."""


def counted_ranks(log: Log) -> tuple[Process, ...]:
    """The ranks whose counters can be compared. NCCL's own lines number the collectives differently from torch."""
    timed_out = bool(log.of("timeout"))
    ranks = tuple(
        Process(p.rank, history=p.history)
        for p in log.evidence.processes
        if p.rank is not None and p.history and p.history.completion_known == timed_out
        if not any(pending.call.op == COALESCED for pending in p.history.pending)
        if p.history.pending or p.rank not in log.waiting
    )
    return () if any((process.rank or 0) > len(ranks) + _MAX_UNSEEN for process in ranks) else ranks


def dumped_threads(job: Job, log: Log) -> list[State]:
    """Of each process that has a stack, the thread that trains or loads."""
    states, has_main = [], any(process.main_thread for process in log.evidence.processes)
    for process in log.evidence.processes if log.of("thread") or log.errors("interrupt") else ():
        thread = process.trainer  # An excerpt may begin among the side threads of a process.
        if thread and (thread.main or not has_main or _operation(thread.stack)):
            wait, op = wait_of(job, process, thread), _operation(thread.stack)
            op = op or (SOME_COLLECTIVE if process.rank in log.waiting else None)
            position = Position(Call(op, stack=thread.stack)) if op and not in_loader_worker(thread.stack) else None
            kind = "collective" if position else wait.kind
            states.append(State(kind, process, thread, process.rank, wait, position, "reported"))
    return states


def _operation(stack: Stack) -> str | None:
    if has(stack[:2], "cuda/__init__.py", "synchronize") or has(stack[:2], "cuda/streams.py", "synchronize"):
        return GPU_WAIT
    if has(stack[:2], "distributed/rendezvous.py") or has(stack[:2], "distributed_c10d.py", "_store_based_barrier"):
        return operation_in(stack) or "init_process_group"
    return operation_in(stack) or ("backward" if in_backward(stack) else None)
