"""The evidence of several nodes, or of several kinds, as that of one job."""

from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.cluster.paces import latest_paces
from whyhang.model import Ending, Evidence, Gap, Stall
from whyhang.model.ranks import name_ranks

_SHARE = "Give every node one shared `--dir`, or pass all the nodes' logs to `whyhang explain`."


def merge(nodes: Sequence[Evidence]) -> Evidence:
    """The first one's command and limits stand for all."""
    if len(nodes) == 1:
        return nodes[0]
    observed = [process for node in nodes for process in node.observed]
    ranks = {process.rank for process in observed}
    stubs = {p.rank: p for node in nodes for p in node.processes if p.rank not in ranks}
    silent = {stub.host for stub in stubs.values()}
    known = (machine for node in reversed(nodes) for machine in node.machines)
    machines = {machine.host: machine for machine in known if machine.silent_for_s is None or machine.host in silent}
    # Each node's report must come out the same, so what decides ties is the order of ranks, not who is merging.
    processes = sorted([*observed, *stubs.values()], key=lambda p: (p.rank is None, p.rank or 0))
    own_host = nodes[0].machines[0].host if nodes[0].machines else None
    return replace(
        nodes[0],
        processes=tuple(processes),
        machines=tuple(sorted(machines.values(), key=lambda machine: (machine.host != own_host, machine.host or ""))),
        stall=_stall(nodes),
        ending=_ending(nodes),
        events=tuple({(e.kind, e.text, e.host, e.rank): e for node in nodes for e in node.events}.values()),
        snippets=tuple(dict.fromkeys(snippet for node in nodes for snippet in node.snippets)),
        gaps=tuple(dict.fromkeys(gap for node in nodes for gap in node.gaps)),
        peers=tuple(node.node or "" for node in nodes[1:]),
        paces=latest_paces(pace for node in nodes for pace in node.paces),
    )


def combine(best: Evidence, lesser: Evidence) -> Evidence:
    """Evidence of two kinds. The lesser adds its events, and the stacks or histories where the best has none at all."""
    extra = {process.rank: process for process in lesser.processes if process.rank is not None}
    processes = best.processes
    if lesser.source == "dumps" and not any(process.history for process in processes):
        processes = tuple(replace(p, history=extra[p.rank].history) if p.rank in extra else p for p in processes)
    if best.source == "dumps":
        processes = tuple(replace(p, threads=extra[p.rank].threads) if p.rank in extra else p for p in processes)
    machines, events = best.machines or lesser.machines, (*best.events, *lesser.events)
    return replace(best, processes=processes, machines=machines, events=events, gaps=(*best.gaps, *lesser.gaps))


def unseen_ranks(evidence: Evidence) -> set[int]:
    ranks = [process for process in evidence.processes if process.rank is not None]
    return set(range(max((p.world_size or 0 for p in ranks), default=0))) - {process.rank for process in ranks}


def with_unseen_ranks(evidence: Evidence, remedy: str = _SHARE) -> Evidence:
    """For a job that is known to span nodes."""
    unseen = unseen_ranks(evidence)
    if not unseen or len(evidence.peers or ()) + 1 == evidence.node_count:
        return evidence
    others = (gap for gap in evidence.gaps if gap.kind != "unheard")
    return replace(evidence, gaps=(Gap(name_ranks(unseen), "no word from their node", remedy, "unheard"), *others))


def of_the_latest_launch(nodes: Sequence[Evidence]) -> list[Evidence]:
    """A run id may have been used before. The most impatient node comes first: its limits made the verdict."""
    ordered = sorted(nodes, key=lambda node: -(node.taken_at or 0))
    circle = _acquainted(ordered)
    kept = _without_overlap(circle if circle[1:] or ordered[0].peers is not None else ordered)
    # What a node saved before the others saw it fall silent is out of date.
    silent = _silent_ranks(kept)
    current = [n for n in kept if n.ending or silent.isdisjoint(process.rank for process in n.observed)] or kept
    return sorted(current, key=lambda node: node.stall.patience_s if node.stall else float("inf"))


def _silent_ranks(nodes: Sequence[Evidence]) -> set[int | None]:
    return {rank for n in nodes for rank in {p.rank for p in n.processes} - {p.rank for p in n.observed}}


def _acquainted(ordered: Sequence[Evidence]) -> list[Evidence]:
    """The first, and those that it heard from or that heard from it."""
    names = {ordered[0].node, *(ordered[0].peers or ())} - {None}
    for node in ordered:
        if not names.isdisjoint(node.peers or ()):
            names.update([node.node, *(node.peers or ())])
    return [ordered[0], *(node for node in ordered[1:] if node.node in names)]


def _without_overlap(ordered: Sequence[Evidence]) -> list[Evidence]:
    """Where two hold one rank, the older is of an earlier launch, and so is whoever heard from it."""
    kept: list[Evidence] = []
    taken: set[int | str | None] = set()
    for node in ordered:
        ranks: set[int | str | None] = {process.rank for process in node.observed if process.rank is not None}
        hosts = {process.host for process in node.observed}
        if taken.isdisjoint(ranks or hosts) or (not ranks and node.node in (kept[0].peers or ())):
            kept.append(node)
            taken |= ranks | hosts
    earlier = {node.node for node in ordered} - {node.node for node in kept}
    return [kept[0], *(node for node in kept[1:] if earlier.isdisjoint(node.peers or ()))]


def _stall(nodes: Sequence[Evidence]) -> Stall | None:
    stalls = [node.stall for node in nodes if node.stall]
    if not stalls:
        return None
    going = [node.stall for node in nodes if node.stall and not node.ending] or stalls
    return replace(
        stalls[0],
        quiet_for_s=min(stall.quiet_for_s for stall in going),
        samples=min(stall.samples for stall in going),
        watched_for_s=min(stall.watched_for_s for stall in going),
        timed_out=any(stall.timed_out for stall in stalls),
    )


def _ending(nodes: Sequence[Evidence]) -> Ending | None:
    """The one that brought the others about. The job ended well only if it did on every node."""
    endings = [(node.ending, node.stall is None) for node in nodes if node.ending]

    def weight(ending: Ending, sudden: bool) -> tuple[bool, ...]:
        failed = ending.status != 0 and ending.signal is None
        return ending.stopped_by_whyhang, failed and sudden, ending.signal is not None, failed

    worst = max(endings, key=lambda pair: weight(*pair))[0] if endings else None
    return None if worst and worst.status == 0 and len(endings) < len(nodes) else worst
