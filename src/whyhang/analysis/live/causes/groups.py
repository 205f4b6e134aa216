"""Tells which kind of trouble a root cause made of operations is."""

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.rendezvous import explain_rendezvous
from whyhang.analysis.live.causes.rules import explain_cycle, explain_mismatch
from whyhang.analysis.live.causes.streams import explain_arrived
from whyhang.analysis.live.graph import RootCause
from whyhang.analysis.live.states import JobView
from whyhang.model.states import RENDEZVOUS, TRANSFERS


def explain_operations(job: JobView, root_cause: RootCause) -> Candidate:
    """Return the candidate for a rendezvous, a mismatch, an operation that lacks nobody, or a cycle."""
    operations = [node.operation for node in root_cause.operations if node.operation]
    if any(operation.op in RENDEZVOUS for operation in operations):
        return explain_rendezvous(job, root_cause, operations)

    disputed = [operation for operation in operations if operation.rivals]
    if disputed:
        earliest = min(disputed, key=lambda operation: operation.seq or 0)
        rivals = set(earliest.rivals)
        of_rivals = [operation for operation in operations if not rivals.isdisjoint(operation.ranks)]
        return explain_mismatch(job, root_cause, [earliest, *of_rivals])

    if not any(node.targets for node in root_cause.nodes):
        return explain_arrived(job, root_cause, operations)

    # Where a collective's group is unknown, nothing shows that the ranks wait in different groups.
    has_unknown_group = any(operation.group is None for operation in operations)
    has_transfers = any(operation.op in TRANSFERS for operation in operations)
    if has_unknown_group and len(operations) > 1 and not has_transfers:
        return explain_mismatch(job, root_cause, operations)
    return explain_cycle(job, root_cause)
