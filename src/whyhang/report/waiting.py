"""Each rank's waiting over time, as rows of bars. The rank that the others wait for has the empty row."""

import statistics
from collections.abc import Sequence

from whyhang.knowledge.pace import waiting_in
from whyhang.model import Pace, Record, Straggler
from whyhang.model.quantities import duration

_MAX_ROWS = 16


class Row(Record, frozen=True):
    rank: int
    straggles: bool
    mean: float
    bars: tuple[tuple[float, float, float], ...]
    """Where each begins and how wide it is, as shares of the whole, and the share of it that was spent waiting."""


class Waiting(Record, frozen=True):
    rows: tuple[Row, ...]
    more_ranks: int
    length: str
    on_device: bool


def build_waiting(paces: Sequence[Pace], stragglers: Sequence[Straggler]) -> Waiting | None:
    """A bar reaches to the next spell, since the time in between was not sampled."""
    late = {rank for straggler in stragglers for rank in straggler.ranks}
    known = {pace.rank: [(s, w) for s in pace.windows if (w := waiting_in(pace, s)) is not None] for pace in paces}
    known = {rank: windows for rank, windows in known.items() if windows}
    end = max((windows[-1][0].at_s + windows[-1][0].length_s for windows in known.values()), default=0)
    start = min((windows[0][0].at_s for windows in known.values()), default=0)
    if len(known) < 2 or end <= start:
        return None
    shown = [*sorted(late & known.keys())[: _MAX_ROWS // 2], *sorted(known.keys() - late)][:_MAX_ROWS]
    rows = []
    for rank in sorted(shown):
        edges = [*((window.at_s - start) / (end - start) for window, _ in known[rank]), 1.0]
        shares = [min(max(share, 0.0), 1.0) for _, share in known[rank]]
        bars = tuple((edges[n], max(edges[n + 1] - edges[n], 0.0), share) for n, share in enumerate(shares))
        rows.append(Row(rank, rank in late, statistics.fmean(shares), bars))
    return Waiting(tuple(rows), len(known) - len(rows), duration(end - start), any(pace.on_device for pace in paces))
