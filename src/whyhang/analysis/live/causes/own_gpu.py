"""Ranks that are held up by earlier work of their own GPUs, and so never get to the collective."""

from collections.abc import Sequence

from whyhang.analysis.live.causes.candidates import Candidate, call_site, held_up, waiting
from whyhang.analysis.live.graph import Node, Operation, RootCause
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.knowledge.devices import known_gpus
from whyhang.knowledge.stacks import place_of
from whyhang.model import Fact
from whyhang.model.states import GPU_WAIT


def explain_blocked_hosts(
    job: JobView, root_cause: RootCause, missed: Operation, syncs: Sequence[Operation]
) -> Candidate | None:
    """Name the hosts that wait in `syncs` for their GPUs, have nothing unfinished, and have not issued `missed`.

    What such a GPU runs is not on record. It may be a collective that torch did not make, in which the rank is right to
    wait. So only a minority is named, and never more surely than `possible`. Where nothing tells what has finished, it
    takes a GPU that such a host shares with a rank that waits.
    """
    blocked = [waiter for sync in syncs for waiter in sync.waiters]
    if any(sync.op != GPU_WAIT for sync in syncs) or not blocked or len(blocked) > len(missed.waiters):
        return None
    if not all(map(_has_nothing_unfinished, blocked)) and not _shared_gpu(job, blocked, missed.waiters):
        return None
    ranks = ranks_of(blocked)
    others = [node for node in root_cause.waiters if node.rank not in ranks]
    facts = [
        Fact("blocked_on_own_gpu", ranks, call=missed.position.call),
        *held_up(root_cause, ranks),
        Fact("waits_for_gpu", states=blocked, stack=blocked[0].stack),
        *waiting(others),
        Fact("gpus", states=[*blocked, *others]),
        *_remedies(job, blocked, others),
    ]
    return Candidate("rank_stuck", facts, ranks, stuck_at=place_of(blocked[0].stack), basis="inferred")


def explain_late_kernels(
    job: JobView, root_cause: RootCause, late: Sequence[Node], running: Sequence[Node]
) -> Candidate:
    """Name the ranks that have issued an operation whose kernel has begun only on the `running` ones."""
    position = late[0].position
    assert position
    ranks = ranks_of(late)
    facts = [
        Fact("never_began", ranks, ranks_of(running), call=position.call),
        *waiting(root_cause.waiters),
        Fact("gpus", states=[*late, *running]),
        *_remedies(job, late, running),
    ]
    return Candidate("rank_stuck", facts, ranks, stuck_at=call_site(late[0]))


def _has_nothing_unfinished(node: Node) -> bool:
    history = node.process.history if node.process else None
    return history is not None and history.completion_known and not history.pending


def _remedies(job: JobView, suspects: Sequence[Node], others: Sequence[Node]) -> list[Fact]:
    find_it = Fact("find_the_kernel", ranks_of(suspects), states=suspects)
    shared = _shared_gpu(job, suspects, others)
    return [shared, find_it] if shared else [find_it]


def _shared_gpu(job: JobView, suspects: Sequence[Node], others: Sequence[Node]) -> Fact | None:
    """A GPU that a suspect uses, and on which another rank waits."""
    own = {gpu: suspect for suspect in suspects for gpu in _gpus_of(job, suspect)}
    for other in others:
        for host, index in _gpus_of(job, other):
            if suspect := own.get((host, index)):
                return Fact("shared_gpu", ranks_of([suspect, other]), number=index)
    return None


def _gpus_of(job: JobView, node: Node) -> list[tuple[str | None, int]]:
    process = node.process
    if process is None:
        return []
    return [(process.host, gpu.index) for gpu in known_gpus(job.machine(process.host), process)]
