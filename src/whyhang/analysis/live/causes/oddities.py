"""What is odd about where a stuck call runs: in a finalizer, in a forked child, or in a recomputed forward pass."""

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.graph import Node, RootCause
from whyhang.knowledge.python_frames import finalizer_in, in_process_connection, is_stdlib_frame
from whyhang.knowledge.stacks import own_stack, stack_of
from whyhang.knowledge.torch_frames import in_recomputation
from whyhang.model import Fact, Job, Kind

_WAITS_FOR_A_THREAD = (Kind.SIGNAL, Kind.JOIN)
"""The waits that only another thread can end. A lock that a fork left held has a remedy of its own."""
_UPSET_BY_A_FORK = (Kind.LOCK, Kind.NATIVE, Kind.UNKNOWN, Kind.DEVICE)
"""The waits that may depend on a lock, a native thread or a device that was the parent's."""
_TELL_OF_A_FORK = ("forked_openmp", "forked_lock")


def with_oddities(job: Job, root_cause: RootCause, candidate: Candidate) -> Candidate:
    """Add a fact for each oddity, about the first thread that has it. It changes no cause and accuses nobody."""
    stuck = [*root_cause.threads, *root_cause.path, *root_cause.waiters]
    stuck.sort(key=lambda node: node.rank not in candidate.suspects)
    oddities: dict[str, Fact] = {}
    for node in stuck:
        stack = own_stack(stack_of(node))
        if finalizer := finalizer_in(stack):
            oddities.setdefault("finalizer", Fact("in_finalizer", states=[node], at=finalizer))
        if in_recomputation(stack):
            oddities.setdefault("recomputation", Fact("in_recomputation", states=[node]))

    forked = next(filter(_may_be_upset_by_a_fork, root_cause.threads), None)
    if forked is None or any(fact.kind in _TELL_OF_A_FORK for fact in candidate.facts):
        return candidate._replace(facts=[*candidate.facts, *oddities.values()])
    is_explained = candidate.cause in ("swallowed_exception", "rank_died")
    if is_explained or not (_has_no_thread_to_wake_it(forked) and _left_a_thread_behind(job, forked)):
        return candidate._replace(facts=[*candidate.facts, *oddities.values(), Fact("in_a_fork", states=[forked])])
    # The general advice for such a wait is to look for a thread that no longer runs.
    summary, *details = [fact for fact in candidate.facts if fact.kind != "remedy"]
    return candidate._replace(facts=[summary, Fact("alone_in_a_fork", states=[forked]), *details, *oddities.values()])


def _may_be_upset_by_a_fork(node: Node) -> bool:
    """Whether a thread of a forked child may wait for something of its parent's, and is no worker without a task."""
    if node.process is None or not node.process.forked or node.leads or _is_in_the_stdlib_alone(node):
        return False
    # A rank runs the whole program after its fork, so its queues and connections are most likely its own.
    is_a_helper = node.process.rank is None
    return node.kind in _UPSET_BY_A_FORK or (is_a_helper and node.kind in (*_WAITS_FOR_A_THREAD, Kind.SOCKET))


def _has_no_thread_to_wake_it(node: Node) -> bool:
    """Whether a thread waits for another of its process, where the only others are such as feed a queue."""
    call = node.thread.syscall if node.thread else None
    if node.kind not in _WAITS_FOR_A_THREAD or call is None or not call.private:
        return False
    return all(_is_in_the_stdlib_alone(other) for other in node.targets if other.process is node.process)


def _left_a_thread_behind(job: Job, node: Node) -> bool:
    """Whether the parent of a thread's process runs other threads than those that serve its queues."""
    parent = job.find(node.process.host, node.process.parent) if node.process else None
    stacks = [own_stack(thread.stack) for thread in parent.threads if not thread.main] if parent else []
    return any(stack and not in_process_connection(stack) for stack in stacks)


def _is_in_the_stdlib_alone(node: Node) -> bool:
    return all(map(is_stdlib_frame, own_stack(node.stack)))
