"""Ranks that stand at one line of the user's, and at different lines of a library below it."""

from collections.abc import Sequence

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.positions import fork_of, path_of
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.stacks import own_code, stack_of
from whyhang.model import Fact, Stack


def with_the_fork(job: JobView, candidate: Candidate, waiters: Sequence[Node]) -> Candidate:
    """Add the frames of a library at which the ranks' stacks part, if the candidate has compared no calls itself."""
    if candidate.divergence or any(fact.kind == "parted" for fact in candidate.facts):
        return candidate
    stacks = {node.rank: stack_of(node) for node in waiters if node.rank is not None and _trains(node)}
    for rank in candidate.suspects:
        process = job.ranks.get(rank)
        if rank not in stacks and process and process.trainer:
            stacks[rank] = process.trainer.stack

    by_path: dict[Stack, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        by_path.setdefault(path_of(stack), []).append(rank)
    # The suspects are compared with the largest group of the others.
    groups = sorted(by_path.values(), key=len, reverse=True)
    suspects = set(candidate.suspects)
    first = next((group for group in groups if group[0] in suspects), groups[0] if groups else None)
    second = next((group for group in groups if group is not first), None)
    if first is None or second is None:
        return candidate

    mine = stacks[first[0]]
    theirs = stacks[second[0]]
    fork = fork_of(mine, theirs)
    if fork is None or not fork.is_within_one_function or fork.mine in own_code(mine):
        return candidate
    facts = [Fact("parted", first, at=fork.mine, stack=mine), Fact("parted", second, at=fork.theirs, stack=theirs)]
    return candidate._replace(facts=[*candidate.facts, *facts])


def _trains(node: Node) -> bool:
    return node.process is not None and node.thread is node.process.trainer
