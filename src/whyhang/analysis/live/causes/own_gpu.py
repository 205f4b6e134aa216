"""Ranks that are held up by earlier work of their own GPUs, and so never get to the collective."""

from collections.abc import Sequence
from typing import NamedTuple

from whyhang.analysis.live.causes.candidates import Candidate, call_site, held_up, history_of, waiting
from whyhang.analysis.live.graph import Node, Operation, RootCause
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.knowledge.devices import known_gpus
from whyhang.knowledge.stacks import place_of
from whyhang.model import Fact
from whyhang.model.states import GPU_WAIT


class _GpuId(NamedTuple):
    host: str | None
    number: int


def explain_blocked_hosts(
    job: JobView, root_cause: RootCause, *, missed: Operation, syncs: Sequence[Operation]
) -> Candidate | None:
    """Accuse the hosts that wait in `syncs` for their GPUs, have nothing unfinished, and have not issued `missed`.

    What such a GPU runs is not on record. It may be a collective that torch did not make, in which the rank is right to
    wait. So only a minority is named, and never more surely than `possible`. Where nothing tells what has finished, it
    takes a GPU that such a host shares with a rank that waits.
    """
    if any(sync.op != GPU_WAIT for sync in syncs):
        return None
    blocked = [waiter for sync in syncs for waiter in sync.waiters]
    if not blocked or len(blocked) > len(missed.waiters):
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
    job: JobView, root_cause: RootCause, *, late: Sequence[Node], running: Sequence[Node]
) -> Candidate:
    """Accuse the ranks that have issued an operation whose kernel has begun only on the `running` ones."""
    position = late[0].position
    assert position
    ranks = ranks_of(late)
    facts = [
        Fact("never_began", ranks, ranks_of(running), call=position.call),
        *waiting(root_cause.waiters),
        Fact("gpus", states=[*late, *running]),
        *_remedies(job, late, running),
    ]
    return Candidate("rank_stuck", facts, ranks, stuck_at=call_site(late[0]), rule="kernel_never_began")


def _has_nothing_unfinished(node: Node) -> bool:
    history = history_of(node)
    return history is not None and history.completion_known and not history.pending


def _remedies(job: JobView, suspects: Sequence[Node], others: Sequence[Node]) -> list[Fact]:
    find_it = Fact("find_the_kernel", ranks_of(suspects), states=suspects)
    shared = _shared_gpu(job, suspects, others)
    return [shared, find_it] if shared else [find_it]


def _shared_gpu(job: JobView, suspects: Sequence[Node], others: Sequence[Node]) -> Fact | None:
    """Return the fact that a suspect uses a GPU on which another rank waits, if one does."""
    suspect_on = {gpu: suspect for suspect in suspects for gpu in _gpus_of(job, suspect)}
    for other in others:
        for gpu in _gpus_of(job, other):
            if gpu in suspect_on:
                return Fact("shared_gpu", ranks_of([suspect_on[gpu], other]), number=gpu.number)
    return None


def _gpus_of(job: JobView, node: Node) -> list[_GpuId]:
    process = node.process
    if process is None:
        return []
    return [_GpuId(process.host, gpu.index) for gpu in known_gpus(job.machine(process.host), process)]
