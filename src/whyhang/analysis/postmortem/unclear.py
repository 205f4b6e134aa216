"""Pasted stacks in which no thread is seen to hold up the rest: what they show when they are compared."""

from collections import Counter
from collections.abc import Callable

from whyhang.analysis.event_log import FailureSignal, ranks_of
from whyhang.analysis.live.causes.candidates import Candidate, waiting
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import JobView
from whyhang.analysis.postmortem.pasted_stacks import SOME_COLLECTIVE
from whyhang.knowledge import torch_frames
from whyhang.knowledge.stacks import place_of
from whyhang.model import Cause, Fact
from whyhang.model.states import GPU_WAIT, RENDEZVOUS, TRANSFERS

_UNSPECIFIC_OPERATIONS = frozenset({"backward", "wait", GPU_WAIT, SOME_COLLECTIVE})
"""The operations in which a rank may be waiting for any collective."""


class _Stacks:
    """The pasted stacks of the threads that train, and the operations that they are in."""

    def __init__(self, nodes: list[Node], world_size: int) -> None:
        self.nodes = nodes
        self.has_every_rank = len(nodes) >= world_size
        self.operations = Counter(node.position.call.op for node in nodes if node.position)
        self.collectives = set(self.operations) - _UNSPECIFIC_OPERATIONS
        self.first = next((node for node in nodes if node.position), nodes[0])

    def candidate(self, cause: Cause, summary: str) -> Candidate:
        """Return a candidate that accuses nobody. `summary` is the kind of its first fact."""
        facts = [Fact(summary, states=self.nodes, names=list(self.operations)), *waiting(self.nodes)]
        return Candidate(cause, facts, stuck_at=place_of(self.first.stack), basis="inferred", rule=summary)


def _in_data_parallel(stacks: _Stacks) -> Candidate | None:
    if not torch_frames.in_parallel_apply(stacks.first.stack):
        return None
    return stacks.candidate("unknown", "stacks_in_replicas")


def _in_no_operation(stacks: _Stacks) -> Candidate | None:
    if stacks.operations:
        return None
    return stacks.candidate("unknown", "stacks_at_work")


def _at_the_rendezvous(stacks: _Stacks) -> Candidate | None:
    if not set(stacks.operations) <= RENDEZVOUS:
        return None
    return stacks.candidate("rendezvous", "stacks_meeting")


def _in_different_calls(stacks: _Stacks) -> Candidate | None:
    all_wait = stacks.operations.total() == len(stacks.nodes)
    one_is_beside_others = len(stacks.operations) > 1 and bool(stacks.collectives) and all_wait
    if len(stacks.collectives) <= 1 and not one_is_beside_others:
        return None
    candidate = stacks.candidate("collective_mismatch", "stacks_differ")
    return _with_the_outlier(stacks, candidate) if stacks.has_every_rank else candidate


def _all_on_one_line(stacks: _Stacks) -> Candidate | None:
    are_equal = len({node.stack for node in stacks.nodes}) == 1
    if not stacks.has_every_rank or len(stacks.nodes) < 2 or not are_equal:
        return None
    return stacks.candidate("transport" if stacks.collectives else "unknown", "stacks_agree")


_RULES: tuple[Callable[[_Stacks], Candidate | None], ...] = (
    # DataParallel has no ranks to compare, and its main thread waits in no operation.
    _in_data_parallel,
    _in_no_operation,
    # Ranks that are still making their groups are in different calls, or on one line, without that being the fault.
    _at_the_rendezvous,
    _in_different_calls,
    # The links come last, because only stacks that rule out the rest point at them.
    _all_on_one_line,
)


def explain_stacks(job: JobView, signal: FailureSignal) -> Candidate:
    """Return the candidate of the first rule that fits the stacks."""
    stacks = _Stacks([Node.of(state) for state in signal.states], world_size=job.log.size or 0)
    for rule in _RULES:
        if candidate := rule(stacks):
            return candidate
    return stacks.candidate("unknown", "stacks_waiting")


def _with_the_outlier(stacks: _Stacks, candidate: Candidate) -> Candidate:
    """Suspect the one rank that is in another call than all the rest, if there is one."""
    outlier = _alone_in_its_call(stacks.nodes)
    if outlier is None or outlier.position is None:
        return candidate
    call = outlier.position.call
    peer = next(node for node in stacks.nodes if node is not outlier)
    # One that waits for its device may be in the others' collective, and the stages of a pipeline differ by design.
    is_sure = call.op in stacks.collectives and TRANSFERS.isdisjoint(stacks.operations)
    return candidate._replace(
        facts=[candidate.facts[0], Fact("dissents", states=[outlier], call=call), *candidate.facts[1:]],
        suspects=ranks_of([outlier]),
        went_wrong_at=place_of(outlier.stack),
        stuck_at=place_of(peer.stack),
        basis="reported" if is_sure else "inferred",
        rule="alone_in_its_call",
    )


def _alone_in_its_call(nodes: list[Node]) -> Node | None:
    """Return the only thread in its operation, where all the rest, and at least two, are in one other."""
    by_operation: dict[str | None, list[Node]] = {}
    for node in nodes:
        operation = node.position.call.op if node.position else None
        by_operation.setdefault(operation, []).append(node)
    if len(by_operation) != 2:
        return None
    minority, majority = sorted(by_operation.values(), key=len)
    return minority[0] if len(minority) == 1 < len(majority) else None
