"""The edges of what is over: a failed job, a log, a fault of the machine.

A victim, and a mere symptom, has an edge to the origin: whatever went wrong first. The origin has one to each sign
that may be it. So a bottom need not be a rank: it can be a GPU, a link, or a peer that nobody saw.
"""

from collections.abc import Sequence

from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.root_causes import RootCause, root_causes_under
from whyhang.analysis.live.states import ROOTED, FailureSignal, JobView
from whyhang.analysis.live.states.endings import is_victim
from whyhang.knowledge.faults import ABORTED
from whyhang.knowledge.signs import DEPTH, EXPLANATIONS, OF_THE_MACHINE
from whyhang.knowledge.stacks import has, in_loader_worker, in_shutdown
from whyhang.model import Stack

_BLOCKING = frozenset({"loader", "pipe", "socket", "poll", "lock"})
"""A stack alone shows these waits. A join or an event may be the normal state of a thread that works."""


def origins(job: JobView, waits: Sequence[RootCause], is_over: bool) -> list[RootCause]:
    """`waits` are the bottoms of the job's collectives. A log's count where they rest on what it shows."""
    nodes = [Node("sign", failure_signal=failure_signal) for failure_signal in job.failure_signals(is_over)]
    dumped = list(map(Node.of, job.dumped()))
    trainers = [node for node in dumped if not in_loader_worker(node.stack)]
    if trainers:
        waits_on = any(node.position or has(node.stack, "parallel/parallel_apply.py") for node in trainers)
        nodes.append(
            Node("sign", failure_signal=FailureSignal("stacks_wait" if waits_on else "stacks_work", states=trainers))
        )
    blocked = _blocked(job, trainers)
    for node in blocked:
        if node.kind == "loader":
            node.leads = [worker for worker in dumped if in_loader_worker(worker.stack) and worker.frame][:1]
    firm = _firm(job, waits) if job.evidence_source.reported else []
    nodes.sort(key=lambda node: DEPTH[_kind(node)])
    origin = Node("origin")
    explained = [*(node for node in nodes if _kind(node) in EXPLANATIONS), *blocked]
    origin.leads = explained or nodes[: is_over and not firm]
    others = [node for node in trainers if node.position or node.rank is not None or blocked]
    followers = [*_victims(job, is_over), *(node for node in others if node not in blocked)]
    for node in followers:
        node.kind, node.leads = "collective" if node.position else "victim", [origin]
    machine = (node for node in nodes if _kind(node) in OF_THE_MACHINE)
    root_causes = [
        root_cause
        for root_cause in root_causes_under([*followers, *origin.leads, *machine])
        if root_cause.nodes != [origin]
    ]
    for root_cause in root_causes:
        root_cause.failure_signal = _kind(root_cause.nodes[0])
    return sorted([*root_causes, *firm], key=lambda root_cause: DEPTH[root_cause.failure_signal])


def _kind(node: Node) -> str:
    return node.failure_signal.kind if node.failure_signal else "blocked"


def _victims(job: JobView, is_over: bool) -> list[Node]:
    ended = (rank for rank, p in job.ranks.items() if is_victim(p) or p.status == ABORTED)
    return [Node("victim", rank=rank) for rank in sorted({*job.log.waiting, *ended}) if is_over]


def _blocked(job: JobView, trainers: list[Node]) -> list[Node]:
    """The smallest crowd of pasted stacks that waits for something other than its peers."""
    alike: dict[Stack, list[Node]] = {}
    for node in trainers:
        if node.position is None:
            alike.setdefault(node.stack, []).append(node)
    crowds = sorted(alike.values(), key=len)
    if found := next((c for c in crowds if c[0].kind in _BLOCKING or in_shutdown(c[0].stack)), None):
        return found
    # A rank that waits for NCCL may stand on any line that touches its GPU, so ranks on one line are taken to wait.
    lone = [crowd[0] for crowd in crowds if len(crowd) == 1]
    in_calls = sum(node.position is not None for node in trainers)
    if len(lone) != 1 or len(trainers) == 1 or len(crowds) > (1 if in_calls else 2):
        return []
    if not in_calls or len(trainers) == 2 or (lone[0].process and lone[0].process.uses_gpu):
        lone[0].basis = "inferred"
    return lone if lone[0].rank is not None or not job.log.time_outs else []


def _firm(job: JobView, waits: Sequence[RootCause]) -> list[RootCause]:
    """Ranks that disagree, or that are seen to lag. A rank that is missing from a log may only be left out."""
    operations = (root_cause.nodes[0].operation for root_cause in waits if not root_cause.nodes[0].targets)
    overtaken = [one for one in operations if one and one.finished_by and one.op not in ROOTED]
    is_one_rank = sum(len(one.waiters) for one in overtaken) == 1 and len(job.ranks) > 2
    for root_cause in waits:
        first = root_cause.nodes[0]
        is_idle = first.process and first.process.history and first.process.history.groups and not first.position
        if any(node.operation and node.operation.rivals for node in root_cause.nodes):
            root_cause.failure_signal = "counters_clash"
        elif is_idle or (is_one_rank and first.operation is overtaken[0]):
            root_cause.failure_signal = "counters_lag"
    return [root_cause for root_cause in waits if root_cause.failure_signal]
