"""Groups and transfers that wait for each other: what the rules may ask of such a cycle, and how it is described."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.analysis.live.causes import remedies
from whyhang.analysis.live.causes.candidates import (
    MAX_GROUPS,
    Candidate,
    call_site,
    first_of_ranks,
    history_of,
    waiting,
)
from whyhang.analysis.live.causes.habits import MissedCall, missed_call_of, token
from whyhang.analysis.live.causes.remedies import BranchPoint
from whyhang.analysis.live.causes.streams import in_transfer
from whyhang.analysis.live.causes.waited_calls import branch_point_of
from whyhang.analysis.live.causes.ways import Way
from whyhang.analysis.live.graph import Node, Operation, RootCause
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.knowledge.frameworks import framework_call
from whyhang.knowledge.stacks import own_frame, place_of, stack_of
from whyhang.model import Fact, Frame, Kind, Pending
from whyhang.model.states import TRANSFERS

MAX_COMPARED = 8
"""How many operations or ranks of a cycle are each compared with all the others, which takes quadratic time."""
_MAX_MEMBERS = 256
"""How many ranks of a cycle have their histories read. It bounds the time in a job of thousands."""
_IN_ORDER_BACKEND = "nccl2"
"""The backend that runs all of a group's transfers in order, in torch 2.15 and 2.16.

The old backend, unless given a `device_id`, and nccl-lazy give each pair of ranks a communicator of its own.
"""


class Cycle:
    """Operations that each wait for a rank which is in another of them."""

    def __init__(self, job: JobView, root_cause: RootCause) -> None:
        self.job = job
        self.root_cause = root_cause
        self._threads = [node for node in root_cause.nodes if node.kind is Kind.COLLECTIVE]

    @functools.cached_property
    def members(self) -> list[Node]:
        """The threads that wait in the cycle's operations, or the first of them if there are many."""
        return self._threads[:_MAX_MEMBERS]

    @functools.cached_property
    def core(self) -> list[Node]:
        """The operations that wait for each other directly, if any do. A longer way round passes their victims."""
        nodes = self.root_cause.operations
        awaited = {node: set(_operations_awaited_by(node)) for node in nodes}
        mutual = []
        for node in nodes:
            if any(node in awaited.get(other, ()) for other in awaited[node]):
                mutual.append(node)
        return mutual or nodes

    @functools.cached_property
    def operations(self) -> list[Operation]:
        """The operations of the core."""
        return [node.operation for node in self.core if node.operation]

    @functools.cached_property
    def inside(self) -> list[Node]:
        """The threads that wait in one operation of the core and are missing from another."""
        awaited = {target for node in self.core for target in node.targets}
        relays = [node for node in awaited if node.is_a_relay]
        for relay in relays:
            awaited.update(relay.leads)
        core = set(self.core)
        return [node for node in self._threads if node in awaited and node.targets[0] in core] or self._threads

    @functools.cached_property
    def has_transfers(self) -> bool:
        return any(operation.op in TRANSFERS for operation in self.operations)

    @functools.cached_property
    def missed_calls(self) -> dict[Node, MissedCall]:
        """The members that have left their own patterns by a call that the cycle waits for, unless all have."""
        positions = [node.position for node in self.members if node.position]
        awaited_calls = {token(position.call) for position in positions}
        awaited_peers = {position.peer for position in positions}
        found = {}
        for node in self.members:
            missed = missed_call_of(history_of(node))
            if missed is None:
                continue
            if missed.expected.op in TRANSFERS:
                is_awaited = node.rank in awaited_peers
            else:
                is_awaited = token(missed.expected) in awaited_calls
            if is_awaited:
                found[node] = missed
        return found if len(found) < len(self.members) else {}


class Outlier(NamedTuple):
    """The ranks of a cycle that left the common order, according to one rule."""

    suspects: tuple[int, ...]
    passed_over: Operation | None = None
    """The operation that some ranks made and the others did not."""
    at: Frame | None = None
    """The line that went wrong, if the rule knows better than the branch around that operation."""
    is_past: bool = False
    """Whether the suspects are seen to be further on than that operation, so that they will not make it later."""


def _operations_awaited_by(operation: Node) -> list[Node]:
    """Return the operations in which the ranks that are missing from this one wait."""
    return [target.targets[0] for target in operation.targets if target.kind is Kind.COLLECTIVE]


def queue_of(node: Node) -> tuple[Pending, ...]:
    """Return the unfinished operations of a thread's process, in the order of issue."""
    return node.process.pending if node.process else ()


def accuse(cycle: Cycle, outlier: Outlier) -> Candidate:
    """Return the candidate that describes a cycle and suspects the outlier."""
    suspect = first_of_ranks(cycle.inside, outlier.suspects, default=cycle.inside[0])
    if outlier.passed_over and outlier.at and not cycle.has_transfers:
        return _one_sided(cycle, outlier, suspect)

    branch_point = _branch_point_at_passed_over(cycle, outlier, suspect)
    guard = branch_point.guard if branch_point else None
    went_wrong_at = None
    if outlier.passed_over:
        went_wrong_at = outlier.at or call_site(outlier.passed_over.waiters[0])
    if guard and branch_point and branch_point.branch and not outlier.at:
        went_wrong_at = guard.frame

    facts = [_cycle_fact(cycle)]
    if branch_point and outlier.is_past:
        facts.append(Fact("went_past", branch_point.others, call=branch_point.way.since[0]))
    facts += waiting(cycle.root_cause.waiters)
    is_left_out = branch_point is not None and (outlier.is_past or guard is not None or cycle.has_transfers)
    if fact := _held_back_by_one_queue(cycle.inside[:MAX_COMPARED]):
        facts.append(fact)
    elif branch_point and is_left_out:
        facts += remedies.for_a_call(branch_point, is_new=False)
    else:
        facts += _remedies(cycle, outlier, suspect)

    is_guessed = not cycle.root_cause.proven and any(_is_guessed(cycle.job, node) for node in cycle.core)
    return Candidate(
        cause="collective_mismatch" if guard and not guard.about_rank else "group_cycle",
        facts=facts,
        suspects=outlier.suspects,
        went_wrong_at=went_wrong_at,
        stuck_at=call_site(suspect),
        in_library=remedies.place_in_a_library(branch_point) if branch_point and is_left_out else None,
        branch=branch_point.branch if branch_point and not outlier.at else None,
        basis="inferred" if is_guessed else "observed",
    )


def _branch_point_at_passed_over(cycle: Cycle, outlier: Outlier, suspect: Node) -> BranchPoint | None:
    """Return the way to the collective that some ranks made and others passed over."""
    operation = outlier.passed_over
    if operation is None or operation.op in TRANSFERS:
        return None
    lacking = [suspect]
    if suspect in operation.waiters:
        lacking = [node for node in cycle.inside if node not in operation.waiters] or lacking
    else:
        lacking += [node for node in cycle.inside if node.rank in outlier.suspects and node is not suspect]
    return branch_point_of(
        cycle.job, operation.position.call, operation.waiters, lacking=ranks_of(lacking), other=stack_of(lacking[0])
    )


def _cycle_fact(cycle: Cycle) -> Fact:
    links = [_link(node) for node in cycle.inside[:MAX_GROUPS]]
    not_shown = len(cycle.inside) - len(links)
    return Fact("cycle", ranks_of(cycle.inside), parts=links, number=not_shown or None)


def _link(node: Node) -> Fact:
    operation = node.targets[0].operation
    assert operation
    fact = in_transfer(node, "link")
    return fact if operation.op in TRANSFERS else fact._replace(group=operation.group)


def _remedies(cycle: Cycle, outlier: Outlier, suspect: Node) -> list[Fact]:
    """Return what to try where no collective is seen to have been left out."""
    nodes = list(dict.fromkeys([suspect, *cycle.inside[:MAX_GROUPS]]))
    in_framework = next((node for node in nodes if framework_call(stack_of(node))), None)
    first = in_framework or suspect
    other = next((node for node in nodes if stack_of(node) != stack_of(first)), None)
    way = Way(cycle.job, stack_of(first), stack_of(other) if other else ())
    branch_point = BranchPoint(way, ranks_of([first]), ranks_of([other]) if other else ())
    seen = remedies.where_they_part(branch_point)

    # The user does not write a framework's transfers, and does not choose the order of its groups.
    is_alone = outlier.passed_over is not None and first in outlier.passed_over.waiters
    if advice := remedies.framework_advice(branch_point, {"not_called"} if is_alone else set()):
        return [*seen, *advice]
    passed_over = outlier.passed_over
    if passed_over and passed_over.op in TRANSFERS:
        return [*seen, Fact("other_half", outlier.suspects, call=passed_over.position.call)]
    if not cycle.has_transfers:
        return [*seen, Fact("one_order")]
    ops = {operation.op for operation in cycle.operations}
    return [*seen, Fact("pair_transfers" if len(ops) == 1 else "match_transfers")]


def _held_back_by_one_queue(inside: list[Node]) -> Fact | None:
    """Return the fact that a rank has queued the half that a peer waits for behind a transfer with another peer."""
    waits = {(node.rank, node.position.call.op, node.position.peer) for node in inside if node.position}
    for node in inside:
        head = node.position.pending if node.position else None
        history = history_of(node)
        if head is None or head.call.op not in TRANSFERS or history is None:
            continue
        log = history.group(head.group)
        if log is None or log.backend != _IN_ORDER_BACKEND:
            continue
        for later in history.pending:
            other_half = "recv" if later.call.op == "send" else "send"
            is_awaited = (later.peer, other_half, node.rank) in waits
            if is_awaited and later.group == head.group and later.peer != head.peer:
                return Fact("one_queue", ranks_of([node]), call=later.call, other_call=head.call)
    return None


def _is_guessed(job: JobView, node: Node) -> bool:
    """Whether an operation may not be waiting for the ranks that it seems to."""
    operation = node.operation
    assert operation
    if not operation.needs_all or operation.position.presumed:
        return True
    if not operation.seq or not operation.position.on_device:
        return False
    # A member whose numbers are lost may have finished the operation.
    numbered = job.frontier.records(operation.group or "")
    return any(target.kind is Kind.COLLECTIVE and target.rank not in numbered for target in node.targets)


def _one_sided(cycle: Cycle, outlier: Outlier, suspect: Node) -> Candidate:
    """Describe a call that one side made and the other never will. That they wait in two groups is only the result."""
    operation = outlier.passed_over
    assert operation
    makers = operation.waiters
    lacking = [node for node in cycle.inside if node not in makers] or cycle.inside
    summary = Fact(
        "added" if suspect in makers else "skipped",
        ranks=ranks_of(makers),
        others=ranks_of(lacking),
        group=operation.group,
        call=operation.position.call,
    )
    candidate = as_mismatch(cycle, summary, suspects=outlier.suspects, makers=makers, lacking=lacking, stuck=suspect)
    return candidate._replace(went_wrong_at=outlier.at, stuck_at=call_site(suspect))


def as_mismatch(
    cycle: Cycle,
    summary: Fact,
    *,
    suspects: Sequence[int],
    makers: Sequence[Node],
    lacking: Sequence[Node],
    stuck: Node,
) -> Candidate:
    """Describe a cycle as a mismatch: `lacking` did not make the summary's call, and `makers` did."""
    assert summary.call
    branch_point = branch_point_of(
        cycle.job, summary.call, makers, lacking=ranks_of(lacking), other=stack_of(lacking[0])
    )
    facts = [
        summary,
        *waiting(cycle.root_cause.waiters),
        *remedies.for_a_call(branch_point, is_new=summary.kind == "added"),
    ]
    return Candidate(
        cause="collective_mismatch",
        facts=facts,
        suspects=suspects,
        went_wrong_at=branch_point.guard.frame
        if branch_point.guard and branch_point.branch
        else own_frame(branch_point.way.stack),
        stuck_at=place_of(stuck.stack or stack_of(stuck)),
        in_library=remedies.place_in_a_library(branch_point),
        branch=branch_point.branch,
    )
