"""The evidence of several nodes as that of one job."""

from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.model.evidence import Ending, Evidence, Stall


def merge(nodes: Sequence[Evidence]) -> Evidence:
    """The first one's command and limits stand for all."""
    if len(nodes) == 1:
        return nodes[0]
    machines = {machine.host: machine for node in reversed(nodes) for machine in node.machines}
    return replace(
        nodes[0],
        processes=tuple(process for node in nodes for process in node.processes),
        machines=tuple(reversed(machines.values())),
        stall=_stall([node.stall for node in nodes if node.stall]),
        ending=_ending([node.ending for node in nodes if node.ending], len(nodes)),
        events=tuple({(e.kind, e.text, e.host, e.rank): e for node in nodes for e in node.events}.values()),
        snippets=tuple(dict.fromkeys(snippet for node in nodes for snippet in node.snippets)),
        gaps=tuple(dict.fromkeys(gap for node in nodes for gap in node.gaps)),
    )


def of_the_latest_launch(nodes: Sequence[Evidence]) -> list[Evidence]:
    """A run id may have been used before. Where two files hold one rank, the older is of an earlier launch."""
    kept: list[Evidence] = []
    taken: set[int] = set()
    for node in sorted(nodes, key=lambda node: -(node.taken_at or 0)):
        ranks = {process.rank for process in node.processes if process.rank is not None}
        if taken.isdisjoint(ranks):
            kept.append(node)
            taken |= ranks
    return kept


def _stall(stalls: Sequence[Stall]) -> Stall | None:
    if not stalls:
        return None
    quiet = min(stall.quiet_for_s for stall in stalls)
    return replace(stalls[0], quiet_for_s=quiet, timed_out=any(stall.timed_out for stall in stalls))


def _ending(endings: Sequence[Ending], nodes: int) -> Ending | None:
    """The job ended well only if it did on every node."""
    worst = max(endings, key=lambda e: (e.stopped_by_whyhang, e.status != 0, e.signal is None), default=None)
    return None if worst and worst.status == 0 and len(endings) < nodes else worst
