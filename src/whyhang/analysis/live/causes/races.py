"""Two threads that use one group, and whose calls reached it in different orders. That is no rank's fault."""

from whyhang.analysis.live.causes.candidates import Candidate, call_site, waiting
from whyhang.analysis.live.graph import Operation, RootCause
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.stacks import own_frame, with_origin
from whyhang.model import Call, CollectiveId, Fact, State


def explain_race(job: JobView, root_cause: RootCause, blocked: Operation) -> Candidate | None:
    """Where a side thread's call on some ranks has met the trainer's on others."""
    trainers: dict[int, Call] = {}
    aside: dict[int, tuple[State, Call]] = {}
    for rank in (*blocked.ranks, *blocked.rivals) if blocked.rivals else ():
        process = job.ranks[rank]
        pending = next((p for p in process.pending if (p.group, p.seq) == (blocked.group, blocked.seq)), None)
        if pending is None or pending.thread is None or pending.call.in_backward:
            continue
        thread = next((thread for thread in process.threads if thread.ident == pending.thread), None)
        if thread and thread is not process.trainer and thread.name and not thread.name.startswith("Dummy"):
            aside[rank] = State("collective", process, thread, rank), pending.call
        elif thread is process.trainer:
            trainers[rank] = pending.call
    if not trainers or not aside:
        return None
    (state, call), usual = aside[min(aside)], trainers[min(trainers)]
    stack = with_origin(call.stack, state.thread)
    facts = [
        Fact("differs", sorted(aside), sorted(trainers), call=call, other_call=usual),
        Fact("two_threads", states=[state], call=call, group=blocked.group, number=blocked.seq, stack=stack),
        *waiting(root_cause.waiters),
    ]
    stuck_at = own_frame(usual.stack) or call_site(blocked.waiters[0])
    divergence = CollectiveId(blocked.group or "", blocked.seq or 0)
    return Candidate("collective_mismatch", facts, (), own_frame(stack), stuck_at, divergence=divergence)
