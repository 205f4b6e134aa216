"""From the root causes of the wait graph to candidates: which module of `causes` explains each."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from whyhang.analysis.event_log import ranks_of
from whyhang.analysis.live.causes.absence import are_dying_victims, are_victims, explain_absence
from whyhang.analysis.live.causes.actors import explain_idle_actors, left_idle
from whyhang.analysis.live.causes.blind import explain_blindly
from whyhang.analysis.live.causes.candidates import Candidate, blameless, others_than, waiting
from whyhang.analysis.live.causes.dropped_handles import with_dropped_handles
from whyhang.analysis.live.causes.engines import explain_engine, unless_unrecognised
from whyhang.analysis.live.causes.errors import with_errors
from whyhang.analysis.live.causes.feeders import with_feeders
from whyhang.analysis.live.causes.groups import explain_operations
from whyhang.analysis.live.causes.keys import all_wait_for_keys, explain_keys
from whyhang.analysis.live.causes.library_forks import with_the_fork
from whyhang.analysis.live.causes.oddities import with_oddities
from whyhang.analysis.live.causes.rendezvous import with_launcher_variables
from whyhang.analysis.live.causes.resting_servers import explain_rest
from whyhang.analysis.live.causes.rules import with_the_origin
from whyhang.analysis.live.causes.servers import explain_servers, is_served, with_other_clients
from whyhang.analysis.live.causes.side_groups import explain_side_group, is_about_a_side_group, with_side_waiters
from whyhang.analysis.live.causes.streams import explain_idle
from whyhang.analysis.live.causes.threads import explain_threads
from whyhang.analysis.live.causes.waiting_requests import with_requests
from whyhang.analysis.live.graph import Graph, Node, RootCause
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.endings import is_victim
from whyhang.analysis.live.states.side_groups import port_of
from whyhang.analysis.stillness import Worker
from whyhang.knowledge.stacks import own_code
from whyhang.model import Fact, Kind, WaitFlag
from whyhang.model.states import TRANSFERS

MAX_CANDIDATES = 16
"""The most candidates that an analysis makes. Each costs a pass over the ranks, and a report shows only a few."""
_MAX_TIMED_ROOT_CAUSES = 8
"""Of root causes that are alike, this many are asked when they last worked. There can be one for each rank."""
_ABSENT = frozenset({Kind.EXITED, Kind.STOPPED, Kind.SILENT, Kind.UNSEEN})
"""The kinds of node that stand for a rank which is not running, or is not seen."""


@dataclasses.dataclass
class AlikeRootCauses:
    """Root causes that one finding describes, such as the same wait on several ranks."""

    members: Sequence[RootCause]
    waiters: list[Node]
    """The threads that any of them holds up."""
    is_working: bool = False
    """Whether they have worked lately, and so are described as work rather than as a hang."""

    @classmethod
    def of(cls, members: Sequence[RootCause], is_working: bool = False) -> "AlikeRootCauses":
        waiters = dict.fromkeys(waiter for member in members for waiter in member.waiters)
        return cls(members, list(waiters), is_working)

    @property
    def first(self) -> RootCause:
        return self.members[0]

    @property
    def first_node(self) -> Node:
        return self.first.nodes[0]

    @property
    def are_proven(self) -> bool:
        return all(member.proven for member in self.members)

    def as_the_first(self) -> RootCause:
        """Return the first member, with the waiters of all."""
        return RootCause(nodes=self.first.nodes, path=self.first.path, waiters=self.waiters, proven=self.are_proven)

    def as_one(self) -> RootCause:
        """Return one root cause that has the first node of each member, and the waiters of all."""
        nodes = [member.nodes[0] for member in self.members]
        return RootCause(nodes=nodes, path=self.first.path, waiters=self.waiters, proven=self.are_proven)


class _Weakness(NamedTuple):
    """The sort key of root causes: the least weak is named first."""

    is_unproven: bool
    has_no_waiters: bool
    is_vague: bool
    minus_waiters: int

    def is_less_awaited_than(self, other: "_Weakness") -> bool:
        return (self.has_no_waiters, self.is_vague) > (other.has_no_waiters, other.is_vague)


def name_waits(graph: Graph, works_within_s: float | None) -> list[Candidate]:
    """Return a candidate for each kind of root cause in a job that still runs, the weightiest first.

    With `works_within_s`, a root cause that has worked more recently than that is described as working.
    """
    job = graph.job
    if job.is_blind:
        return [explain_blindly(job)]
    if job.is_blurred:
        return [_no_answer("blurred")]
    if job.elsewhere:
        return [_no_answer(job.elsewhere)]

    if of_a_server := explain_rest(graph):
        return [of_a_server]

    ranked = sorted(_without_victims(graph), key=_weakness)
    if not ranked:
        return [_no_answer("nothing_seen")]

    job_is_slow = works_within_s is not None
    strongest = _weakness(ranked[0])
    candidates = []
    for members in ranked[:MAX_CANDIDATES]:
        alike = AlikeRootCauses.of(members, _has_worked(graph, members, works_within_s))
        candidate = explain_root_causes(graph, alike)
        if alike.is_working:
            candidate = unless_every_rank(job, candidate, alike.waiters)
        elif not is_about_a_side_group(candidate):
            root_cause = alike.as_the_first()
            candidate = unless_unrecognised(root_cause, candidate)
            candidate = with_errors(job, root_cause, candidate)
            candidate = with_the_origin(job, candidate)
            candidate = with_dropped_handles(job, root_cause, candidate)
            candidate = with_feeders(job, root_cause, candidate)
            candidate = with_launcher_variables(job, root_cause, candidate)
            candidate = with_oddities(job, root_cause, candidate)
        candidate = with_side_waiters(graph, members, candidate)
        candidate = with_requests(graph, alike.first, candidate)
        is_lead = not alike.first.proven and _weakness(members).is_less_awaited_than(strongest)
        candidates.append(candidate._replace(is_lead=is_lead, is_aside=job_is_slow and not alike.is_working))
    return candidates


def with_worker(candidates: list[Candidate], worker: Worker, is_slow: bool) -> list[Candidate]:
    """Name what works though nothing is seen to wait for it. Where that keeps the job slow, nobody is to blame."""
    if not is_slow:
        aside = Fact("works_aside", states=[worker.state])
        return [candidate._replace(facts=[*candidate.facts, aside]) for candidate in candidates]
    first = candidates[0]
    excused = first._replace(
        facts=[first.facts[0], Fact("may_be_awaited", states=[worker.state])],
        suspects=(),
        involved=(*first.involved, *first.suspects),
        basis="inferred",
        rule="may_await_a_worker",
    )
    return [excused]


def _no_answer(reason: str) -> Candidate:
    return Candidate("unknown", [Fact(reason)], basis="inferred", rule=reason)


def _without_victims(graph: Graph) -> list[list[RootCause]]:
    """Return the root causes in groups, without ranks that only died of another's fault, unless those are all."""
    root_causes = [root_cause for root_cause in graph.root_causes if not are_dying_victims(root_cause)]
    groups = group_alike(root_causes or graph.root_causes)
    return [members for members in groups if not are_victims(graph.job, members[0])] or groups


def _has_worked(graph: Graph, members: list[RootCause], within_s: float | None) -> bool:
    if within_s is None:
        return False
    idle_s = graph.idle_for(node for member in members[:_MAX_TIMED_ROOT_CAUSES] for node in member.path)
    return idle_s is not None and idle_s < within_s


def group_alike(root_causes: Iterable[RootCause]) -> list[list[RootCause]]:
    """Group the root causes that one finding can describe."""
    groups: dict[Hashable, list[RootCause]] = {}
    for root_cause in root_causes:
        groups.setdefault(_likeness(root_cause), []).append(root_cause)
    return list(groups.values())


def _likeness(root_cause: RootCause) -> Hashable:
    """Return a key that is equal for root causes that are alike."""
    node = root_cause.nodes[0]
    if node.kind is Kind.UNSEEN:
        return node.kind
    if node.side_call and not node.leads:
        return port_of(node.side_call.group)
    if node.kind in _ABSENT:
        if node.process is None:
            return node.kind, None
        return node.kind, (node.process.status, node.process.finished, is_victim(node.process))
    if node.operation and not node.targets:
        return node.operation.op in TRANSFERS, bool(node.operation.finished_by)
    if node.kind is Kind.AT_REST:
        return node.wait.type
    if root_cause.operations:
        return id(root_cause)
    return tuple((node.kind, own_code(node.stack)[:1]) for node in (root_cause.path[0], *root_cause.nodes))


def _weakness(members: list[RootCause]) -> _Weakness:
    waiters = max(len(member.waiters) + len(member.side_waiters) for member in members)
    return _Weakness(
        is_unproven=not members[0].proven,
        has_no_waiters=waiters == 0,
        is_vague=all(node.has(WaitFlag.WEAK_ROOT_CAUSE) or node.kind is Kind.UNSEEN for node in members[0].nodes),
        minus_waiters=-waiters,
    )


def _group_beside_the_worlds(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    if alike.is_working:
        return None
    return explain_side_group(graph, alike.members, alike.waiters)


def _absent_ranks(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    if alike.first_node.kind not in _ABSENT:
        return None
    return explain_absence(graph, alike.as_one())


def _operation_that_lacks_nobody(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    node = alike.first_node
    if not alike.first.operations or node.targets:
        return None
    candidate = explain_operations(graph.job, alike.as_one())
    if alike.is_working and candidate.cause == "rendezvous" and not candidate.suspects:
        return blameless(alike.as_one(), "unknown", "still_joining")
    is_recorded = node.operation is not None and bool(node.operation.group)
    if alike.is_working and is_recorded and candidate.cause in ("transport", "rank_stuck", "unknown"):
        facts = [Fact("still_running"), *waiting(alike.waiters), Fact("gpus", states=alike.waiters)]
        return candidate._replace(facts=facts)
    return candidate


def _rank_known_only_by_its_history(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    if graph.job.evidence_source.live or alike.first.operations or alike.first_node.stack:
        return None
    return explain_idle(graph.job, alike.as_one())


def _all_wait_at_the_store(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    if alike.is_working or alike.first_node.kind is not Kind.STORE or not all_wait_for_keys(graph):
        return None
    return explain_keys(graph)


def _actor_left_idle(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    if alike.is_working or not left_idle(alike.first):
        return None
    return explain_idle_actors(alike.as_the_first())


def _part_of_an_engine(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    root_cause = alike.as_the_first() if alike.first.operations else alike.as_one()
    return explain_engine(graph, root_cause, alike.is_working)


def _threads(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    if alike.first.operations and not alike.first.threads:
        return None
    if is_served(alike.first):
        candidate = explain_servers(graph, alike.as_the_first(), alike.members, alike.is_working)
    else:
        candidate = explain_threads(graph, alike.as_the_first(), alike.is_working)
        nodes = (node for member in alike.members for node in (*member.nodes, *member.path[:1]))
        candidate = _with_the_other_members(candidate, alike, ranks_of(nodes))
    return with_other_clients(graph, alike.members, candidate)


def _cycle_in_a_moving_job(graph: Graph, alike: AlikeRootCauses) -> Candidate | None:
    """Ranks are not sampled at one instant, so those of a job that moves may be seen anywhere."""
    if not alike.is_working:
        return None
    return blameless(alike.as_the_first(), "unknown", "lately_moving")


def _cycle_of_operations(graph: Graph, alike: AlikeRootCauses) -> Candidate:
    candidate = explain_operations(graph.job, alike.as_the_first())
    operations = (node.operation for member in alike.members for node in member.operations)
    waiters = (waiter for operation in operations if operation for waiter in operation.waiters)
    return _with_the_other_members(candidate, alike, ranks_of(waiters))


_EXPLAINERS: tuple[Callable[[Graph, AlikeRootCauses], Candidate | None], ...] = (
    # Its members are no ranks of one world, which all the others take them for.
    _group_beside_the_worlds,
    # These three have no thread to describe, so `_threads` would have nothing to say of them.
    _absent_ranks,
    _operation_that_lacks_nobody,
    _rank_known_only_by_its_history,
    # These three have threads, which `_threads` would blame, though the mistake is in what the job asked of them.
    _all_wait_at_the_store,
    _actor_left_idle,
    _part_of_an_engine,
    # A thread that is part of a cycle says more than the operations around it do.
    _threads,
    # Only operations are left. They are a deadlock unless the job moves.
    _cycle_in_a_moving_job,
    _cycle_of_operations,
)
"""The shapes that a root cause can have. The first that fits explains it, and the last fits any."""


def explain_root_causes(graph: Graph, alike: AlikeRootCauses) -> Candidate:
    """Return the candidate of the first explainer that fits, with the ranks that are held up."""
    for explainer in _EXPLAINERS:
        candidate = explainer(graph, alike)
        if candidate is not None:
            rule = candidate.rule or explainer.__name__.removeprefix("_")
            candidate = with_the_fork(graph.job, candidate, alike.waiters)
            return with_waiters(candidate._replace(proven=alike.are_proven, rule=rule), alike.waiters)
    raise AssertionError("the last explainer fits any root cause")


def with_waiters(candidate: Candidate, waiters: Sequence[Node]) -> Candidate:
    """Add the ranks that wait, and what their native frames say of each kind of wait."""
    by_wait = {node.wait.type: node for node in reversed(waiters) if node.wait.is_named_by_native_frames}
    native_waits = [Fact("native_wait", states=[node]) for node in by_wait.values()]
    return candidate._replace(
        involved=(*candidate.involved, *ranks_of(waiters)),
        facts=[*candidate.facts, *native_waits],
    )


def _with_the_other_members(candidate: Candidate, alike: AlikeRootCauses, ranks: Sequence[int]) -> Candidate:
    """Extend a suspicion of the first member's ranks to `ranks`, which are those of all the members."""
    others = sorted(set(ranks) - set(candidate.suspects))
    if len(alike.members) == 1 or not candidate.suspects or not others:
        return candidate
    suspects = [*candidate.suspects, *others]
    summary = candidate.facts[0]
    if summary.kind == "working" and summary.ranks:
        return candidate._replace(suspects=suspects, facts=[summary._replace(ranks=suspects), *candidate.facts[1:]])
    return candidate._replace(suspects=suspects, facts=[*candidate.facts, Fact("same_for", others)])


def only_suspects_wait(candidate: Candidate, waiters: Sequence[Node]) -> bool:
    """Whether several ranks are suspected, and no other rank waits for them."""
    return len(candidate.suspects) > 1 and not others_than(waiters, candidate.suspects)


def unless_every_rank(job: JobView, candidate: Candidate, waiters: Sequence[Node]) -> Candidate:
    """Clear the suspects if they are the whole job, in which case nobody waits for anybody."""
    if only_suspects_wait(candidate, waiters) and len(candidate.suspects) >= job.world_size:
        return candidate._replace(suspects=(), involved=())
    return candidate
