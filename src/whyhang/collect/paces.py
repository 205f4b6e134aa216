"""Keeping the sample windows of this machine's ranks, in a space that does not grow with the run."""

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect.hotspots import Hotspots
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.windows import MIN_WINDOW_S, RankSample, SampledRank, WindowPlan, sample_window
from whyhang.model import Hotspot, Pace, SampleWindow
from whyhang.model.pace import COMPARED_WINDOWS

_MAX_EARLIER_WINDOWS = 48
"""How many windows from before the compared ones are kept, for the picture of the whole run."""
_MAX_HOTSPOTS = 32
"""How many of a rank's hotspots are saved."""
_MAX_RANKS_WITH_CHILDREN = 2
"""How many waiting ranks have their children sampled. Sampling every worker of every rank would be dear."""
_MIN_WAITING_SHARE = 0.1
"""A rank's children are sampled once it waits for a loader, a thread or a child for this share of a window."""


class _WindowHotspots(NamedTuple):
    """One rank's hotspots in one window."""

    hotspots: Hotspots
    with_children: bool
    """Whether its children were sampled."""


class SampleHistory:
    """Takes sample windows of this machine's ranks, and keeps the `Pace` of each."""

    def __init__(self, members: Sequence[SampledRank], probes: ProbeFolder | None) -> None:
        self.members = members
        self._probes = probes
        self.paces = tuple(Pace(member.rank, member.world_size) for member in members)
        self._hotspots = [collections.deque[_WindowHotspots](maxlen=COMPARED_WINDOWS) for _ in members]
        self.expected_s = MIN_WINDOW_S
        """How long the next window is expected to last."""

    def sample(self, at_s: float, cancelled: threading.Event) -> None:
        """Sample one more window. This takes seconds."""
        plan = WindowPlan(at_s=at_s, expected_s=self.expected_s, with_children=self._ranks_with_children())
        self.add(sample_window(self.members, probes=self._probes, plan=plan, cancelled=cancelled), plan)

    def add(self, samples: Sequence[RankSample], plan: WindowPlan) -> None:
        """Add the results of one window, which are in the order of `members`."""
        paces = list(self.paces)
        for index, sample in enumerate(samples):
            paces[index] = replace(paces[index], failure=sample.failure)
            if sample.window is None:
                continue
            with_children = self.members[index].pid in plan.with_children
            self._hotspots[index].append(_WindowHotspots(sample.hotspots or {}, with_children))
            paces[index] = replace(
                paces[index],
                on_device=sample.on_device,
                gpu=sample.gpu,
                windows=_thinned((*paces[index].windows, sample.window)),
                hotspots=_mean_hotspots(self._hotspots[index]),
            )
            if self._probes:  # Without counters, a window lasts as long as it was told to.
                self.expected_s = sample.window.length_s
        self.paces = tuple(paces)

    def _ranks_with_children(self) -> set[int]:
        """Return the ranks, by pid, that wait most for their helpers and, to compare, the one that waits least."""
        shares = {member.pid: _waiting_share(pace) for member, pace in zip(self.members, self.paces, strict=True)}
        most_first = sorted(shares, key=lambda pid: -shares[pid])
        waiting = {pid for pid in most_first[:_MAX_RANKS_WITH_CHILDREN] if shares[pid] >= _MIN_WAITING_SHARE}
        return waiting | {most_first[-1]}


def _waiting_share(pace: Pace) -> float:
    """Return the share of its last window in which a rank waited for a loader, a thread or a child."""
    if not pace.windows:
        return 0
    inside = pace.windows[-1].inside
    return inside.get("loader", 0) + inside.get("thread", 0) + inside.get("child", 0)


def _thinned(windows: tuple[SampleWindow, ...]) -> tuple[SampleWindow, ...]:
    """Drop an early window if there are too many: the one whose neighbours are closest, so the rest cover the run."""
    if len(windows) <= COMPARED_WINDOWS + _MAX_EARLIER_WINDOWS:
        return windows
    spare = min(range(1, _MAX_EARLIER_WINDOWS), key=lambda index: windows[index + 1].at_s - windows[index - 1].at_s)
    return (*windows[:spare], *windows[spare + 1 :])


def _mean_hotspots(windows: Sequence[_WindowHotspots]) -> tuple[Hotspot, ...]:
    """Return the commonest hotspots, each with its mean share of the windows in which it could have been seen."""
    windows_with_children = max(sum(window.with_children for window in windows), 1)
    shares: dict[Hotspot, float] = collections.defaultdict(float)
    for window in windows:
        for hotspot, share in window.hotspots.items():
            is_in_the_rank = hotspot.where in ("trainer", "thread")
            shares[hotspot] += share / (len(windows) if is_in_the_rank else windows_with_children)
    commonest = sorted(shares, key=lambda hotspot: -shares[hotspot])[:_MAX_HOTSPOTS]
    return tuple(replace(hotspot, share=round(shares[hotspot], 3)) for hotspot in commonest)
