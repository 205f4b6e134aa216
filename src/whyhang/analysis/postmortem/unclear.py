"""Where too little is seen to find a bottom: procfs alone, or pasted stacks that show nobody holding the rest up."""

from collections import Counter

from whyhang.analysis.live.causes.candidates import Candidate, waiting
from whyhang.analysis.live.graph import Node
from whyhang.analysis.live.states import FailureSignal, JobView, ranks_of
from whyhang.analysis.postmortem.reported_waits import SOME_COLLECTIVE
from whyhang.knowledge.stacks import has, place_of
from whyhang.model import Basis, Cause, Fact, Process, State
from whyhang.model.states import GPU_WAIT, RENDEZVOUS, TRANSFERS

_ABSENCES: dict[str, Cause] = {"exited": "rank_died", "stopped": "rank_stopped"}


def explain_blindly(job: JobView) -> Candidate:
    alike: dict[str, list[State]] = {}
    for process in job.ranks.values() or job.processes:
        alike.setdefault(_sleep_of(process), []).append(State("process", process, rank=process.rank))
    facts = [Fact("sleeping", states=states, names=[sleep]) for sleep, states in alike.items()]
    for state, cause in _ABSENCES.items():
        if ranks := ranks_of(alike.get(state, ())):
            return Candidate(cause, [Fact("blind", ranks, names=[state]), *facts], ranks, basis="inferred")
    return Candidate("unknown", [Fact("blind"), *facts], basis="inferred")


def _sleep_of(process: Process) -> str:
    call = process.main_thread.syscall if process.main_thread else None
    if process.state != "alive":
        return process.state
    return "running" if any(thread.computes for thread in process.threads) else call.kind if call else "other"


def explain_stacks(job: JobView, failure_signal: FailureSignal) -> Candidate:
    nodes = list(map(Node.of, failure_signal.states))
    ops = Counter(node.position.call.op for node in nodes if node.position)
    first = next((node for node in nodes if node.position), nodes[0])
    collectives = set(ops) - {"backward", "wait", GPU_WAIT, SOME_COLLECTIVE}
    cause: Cause = "unknown"
    dissenter = None
    if has(first.stack, "parallel/parallel_apply.py"):
        kind = "stacks_in_replicas"
    elif not ops:
        kind = "stacks_at_work"
    elif set(ops) <= RENDEZVOUS:
        cause, kind = "rendezvous", "stacks_meeting"
    elif len(collectives) > 1 or (len(ops) > 1 and collectives and ops.total() == len(nodes)):
        cause, kind = "collective_mismatch", "stacks_differ"
        dissenter = _dissenter(nodes)
    elif len(nodes) >= max(job.log.size or 0, 2) and len({node.stack for node in nodes}) == 1:
        cause, kind = "transport" if collectives else "unknown", "stacks_agree"
    else:
        kind = "stacks_waiting"
    facts = [Fact(kind, states=nodes, names=list(ops)), *waiting(nodes)]
    if not dissenter or not dissenter.position or len(nodes) < (job.log.size or 0):
        return Candidate(cause, facts, stuck_at=place_of(first.stack), basis="inferred")
    facts.insert(1, Fact("dissents", states=[dissenter], call=dissenter.position.call))
    # One that waits for its device may be in the others' collective, and the stages of a pipeline differ by design.
    basis: Basis = "reported" if dissenter.position.call.op in collectives and not TRANSFERS & set(ops) else "inferred"
    stuck_at = next(place_of(node.stack) for node in nodes if node is not dissenter)
    return Candidate(cause, facts, ranks_of([dissenter]), place_of(dissenter.stack), stuck_at, basis)


def _dissenter(nodes: list[Node]) -> Node | None:
    """The only one in its call, where all the rest, and at least two, are in one other."""
    calls = [node.position and node.position.call.op for node in nodes]
    (_, most), (rare, fewest), *more = Counter(calls).most_common()
    return nodes[calls.index(rare)] if most > fewest == 1 and not more else None
