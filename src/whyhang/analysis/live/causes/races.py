"""Two threads that use one group, and whose calls reached it in different orders. That is no rank's fault."""

from whyhang.analysis.live.causes.candidates import Candidate, call_site, waiting
from whyhang.analysis.live.causes.mismatch import Mismatch
from whyhang.analysis.live.graph import Operation
from whyhang.knowledge.python_frames import has_a_placeholder_name
from whyhang.knowledge.stacks import own_frame, with_origin
from whyhang.model import Call, CollectiveId, Fact, Kind, Pending, Process, State


def threads_race(mismatch: Mismatch) -> Candidate | None:
    """Accuse nobody, where a side thread's call on some ranks has met the training thread's call on others."""
    blocked = mismatch.blocked
    if blocked is None or not blocked.rivals:
        return None
    trainer_calls: dict[int, Call] = {}
    side_calls: dict[int, Call] = {}
    side_threads: dict[int, State] = {}
    for rank in (*blocked.ranks, *blocked.rivals):
        process = mismatch.job.ranks[rank]
        pending = _pending_with_number_of(blocked, process)
        if pending is None or pending.thread is None or pending.call.in_backward:
            continue
        thread = next((thread for thread in process.threads if thread.ident == pending.thread), None)
        if thread is process.trainer:
            trainer_calls[rank] = pending.call
        elif thread and thread.name and not has_a_placeholder_name(thread):
            side_calls[rank] = pending.call
            side_threads[rank] = State(Kind.COLLECTIVE, process=process, thread=thread, rank=rank)
    if not trainer_calls or not side_calls:
        return None

    trainer_call = trainer_calls[min(trainer_calls)]
    side_call = side_calls[min(side_calls)]
    side_thread = side_threads[min(side_calls)]
    stack = with_origin(side_call.stack, side_thread.thread)
    facts = [
        Fact("differs", sorted(side_calls), sorted(trainer_calls), call=side_call, other_call=trainer_call),
        Fact("two_threads", states=[side_thread], call=side_call, group=blocked.group, number=blocked.seq, stack=stack),
        *waiting(mismatch.root_cause.waiters),
    ]
    return Candidate(
        cause="collective_mismatch",
        facts=facts,
        went_wrong_at=own_frame(stack),
        stuck_at=own_frame(trainer_call.stack) or call_site(blocked.waiters[0]),
        divergence=CollectiveId(blocked.group or "", blocked.seq or 0),
    )


def _pending_with_number_of(operation: Operation, process: Process) -> Pending | None:
    for pending in process.pending:
        if pending.group == operation.group and pending.seq == operation.seq:
            return pending
    return None
