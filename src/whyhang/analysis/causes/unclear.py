"""Where too little is seen to find a bottom: procfs alone, or pasted stacks that show nobody holding the rest up."""

from collections import Counter

from whyhang.analysis.causes.clues import Clue, waiting
from whyhang.analysis.graph import Node
from whyhang.analysis.states import Scene, Sign, ranks_of
from whyhang.analysis.states.reported_waits import SOME_COLLECTIVE
from whyhang.knowledge.stacks import has, place_of
from whyhang.model import Cause, Fact, Process, State
from whyhang.model.states import GPU_WAIT, RENDEZVOUS

_ABSENCES: dict[str, Cause] = {"exited": "rank_died", "stopped": "rank_stopped"}


def explain_blindly(job: Scene) -> Clue:
    alike: dict[str, list[State]] = {}
    for process in job.ranks.values() or job.processes:
        alike.setdefault(_sleep_of(process), []).append(State("process", process, rank=process.rank))
    facts = [Fact("sleeping", states=states, names=[sleep]) for sleep, states in alike.items()]
    for state, cause in _ABSENCES.items():
        if ranks := ranks_of(alike.get(state, ())):
            return Clue(cause, [Fact("blind", ranks, names=[state]), *facts], ranks, basis="inferred")
    return Clue("unknown", [Fact("blind"), *facts], basis="inferred")


def _sleep_of(process: Process) -> str:
    call = process.main_thread.syscall if process.main_thread else None
    if process.state != "alive":
        return process.state
    return "running" if any(thread.computes for thread in process.threads) else call.kind if call else "other"


def explain_stacks(job: Scene, sign: Sign) -> Clue:
    nodes = list(map(Node.of, sign.states))
    ops = Counter(node.position.call.op for node in nodes if node.position)
    first = next((node for node in nodes if node.position), nodes[0])
    collectives = set(ops) - {"backward", "wait", GPU_WAIT, SOME_COLLECTIVE}
    cause: Cause = "unknown"
    suspects: tuple[int, ...] = ()
    if has(first.stack, "parallel/parallel_apply.py"):
        kind = "stacks_in_replicas"
    elif not ops:
        kind = "stacks_at_work"
    elif set(ops) <= RENDEZVOUS:
        cause, kind = "rendezvous", "stacks_meeting"
    elif len(collectives) > 1 or (len(ops) > 1 and collectives and ops.total() == len(nodes)):
        cause, kind = "collective_mismatch", "stacks_differ"
        (_, most), (rare, fewest), *more = ops.most_common()
        if most > fewest == 1 and not more and len(nodes) == ops.total() == job.log.size:
            suspects = ranks_of(node for node in nodes if node.position and node.position.call.op == rare)
    elif len(nodes) >= max(job.log.size or 0, 2) and len({node.stack for node in nodes}) == 1:
        cause, kind = "transport" if collectives else "unknown", "stacks_agree"
    else:
        kind = "stacks_waiting"
    facts = [Fact(kind, states=nodes, names=list(ops)), *waiting(nodes)]
    return Clue(cause, facts, suspects, stuck_at=place_of(first.stack), basis="inferred")
