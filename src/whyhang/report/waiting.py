"""Each rank's waiting over time, as rows of bars. The rank that the others wait for has the empty row."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.knowledge.pace import waiting_in
from whyhang.model import Pace, Record, Straggler
from whyhang.model.quantities import duration

_MAX_ROWS = 16
_MAX_STRAGGLER_ROWS = _MAX_ROWS // 2
"""Half the rows are kept for ranks to compare the stragglers with."""


class Bar(Record, frozen=True):
    """One sample window. It reaches to the next, since the time in between was not sampled."""

    left: float
    """Where it begins, as a share of the chart's width."""
    width: float
    height: float
    """The share of the window that was spent waiting."""


class Row(Record, frozen=True):
    rank: int
    straggles: bool
    mean: float
    bars: tuple[Bar, ...]


class WaitingChart(Record, frozen=True):
    rows: tuple[Row, ...]
    more_ranks: int
    length: str
    """The time that the chart spans."""
    on_device: bool


class _Measurement(NamedTuple):
    start_s: float
    end_s: float
    waiting_share: float


def build_waiting_chart(paces: Sequence[Pace], stragglers: Sequence[Straggler]) -> WaitingChart | None:
    """Return the chart, or None if there are no two ranks to compare."""
    by_rank = {pace.rank: _measurements(pace) for pace in paces}
    by_rank = {rank: measurements for rank, measurements in by_rank.items() if measurements}
    if len(by_rank) < 2:
        return None
    start_s = min(measurements[0].start_s for measurements in by_rank.values())
    length_s = max(measurements[-1].end_s for measurements in by_rank.values()) - start_s
    if length_s <= 0:
        return None

    late = {rank for straggler in stragglers for rank in straggler.ranks}
    late_first = sorted(late & by_rank.keys())[:_MAX_STRAGGLER_ROWS] + sorted(by_rank.keys() - late)
    rows = []
    for rank in sorted(late_first[:_MAX_ROWS]):
        bars = _bars(by_rank[rank], start_s, length_s)
        mean = statistics.fmean(bar.height for bar in bars)
        rows.append(Row(rank=rank, straggles=rank in late, mean=mean, bars=bars))
    return WaitingChart(
        rows=tuple(rows),
        more_ranks=len(by_rank) - len(rows),
        length=duration(length_s),
        on_device=any(pace.on_device for pace in paces),
    )


def _measurements(pace: Pace) -> list[_Measurement]:
    measurements = []
    for window in pace.windows:
        share = waiting_in(pace, window)
        if share is not None:
            measurements.append(_Measurement(window.at_s, window.at_s + window.length_s, share))
    return measurements


def _bars(measurements: list[_Measurement], start_s: float, length_s: float) -> tuple[Bar, ...]:
    lefts = [(measurement.start_s - start_s) / length_s for measurement in measurements]
    rights = [*lefts[1:], 1.0]
    bars = []
    for measurement, left, right in zip(measurements, lefts, rights, strict=True):
        height = min(max(measurement.waiting_share, 0.0), 1.0)
        bars.append(Bar(left=left, width=max(right - left, 0.0), height=height))
    return tuple(bars)
