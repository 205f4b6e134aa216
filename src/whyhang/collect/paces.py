"""Keeping the spells of this machine's ranks, in a space that does not grow with the run."""

import collections
import threading
from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.collect.hotspots import Hotspots
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.windows import LEAST_S, Member, Reading, Terms, sample_window
from whyhang.model import Hotspot, Pace, SampleWindow
from whyhang.model.pace import COMPARED_WINDOWS

_MAX_EARLIER, _MAX_HOTSPOTS = 48, 32
_MAX_FOLLOWED = 2
_WORTH_FOLLOWING = 0.1


class SampleHistory:
    def __init__(self, members: Sequence[Member], probes: ProbeFolder | None) -> None:
        self.members, self._probes = members, probes
        self.paces = tuple(Pace(member.rank, member.world_size) for member in members)
        self._hotspots: list[collections.deque[tuple[Hotspots, bool]]] = [
            collections.deque(maxlen=COMPARED_WINDOWS) for _ in members
        ]
        self.expected_s = LEAST_S

    def sample(self, at_s: float, cancelled: threading.Event) -> None:
        """One more spell. It takes seconds."""
        terms = Terms(at_s, self.expected_s, self._worth_following())
        self.add(sample_window(self.members, self._probes, terms, cancelled), terms)

    def add(self, readings: Sequence[Reading], terms: Terms) -> None:
        paces = list(self.paces)
        for place, reading in enumerate(readings):
            pace = replace(paces[place], failure=reading.failure)
            if reading.window:
                self._hotspots[place].append((reading.hotspots or {}, self.members[place].pid in terms.with_children))
                windows, hotspots = _thinned((*pace.windows, reading.window)), _usual(self._hotspots[place])
                pace = replace(pace, on_device=reading.on_device, gpu=reading.gpu, windows=windows, hotspots=hotspots)
                self.expected_s = reading.window.length_s if self._probes else self.expected_s
            paces[place] = pace
        self.paces = tuple(paces)

    def _worth_following(self) -> set[int]:
        """Sampling every worker of every rank would be dear. One rank that waits for none is needed to compare."""
        last = {
            m.pid: pace.windows[-1].inside for m, pace in zip(self.members, self.paces, strict=True) if pace.windows
        }
        shares = {pid: sum(own.get(kind, 0) for kind in ("loader", "thread", "child")) for pid, own in last.items()}
        ordered = sorted(self.members, key=lambda member: -shares.get(member.pid, 0))
        most = (member.pid for member in ordered[:_MAX_FOLLOWED] if shares.get(member.pid, 0) >= _WORTH_FOLLOWING)
        return {*most, ordered[-1].pid}


def _thinned(windows: tuple[SampleWindow, ...]) -> tuple[SampleWindow, ...]:
    """Before the window, the one goes whose neighbours are closest, so that the rest cover the whole run."""
    if len(windows) <= COMPARED_WINDOWS + _MAX_EARLIER:
        return windows
    spare = min(range(1, _MAX_EARLIER), key=lambda place: windows[place + 1].at_s - windows[place - 1].at_s)
    return (*windows[:spare], *windows[spare + 1 :])


def _usual(window: Sequence[tuple[Hotspots, bool]]) -> tuple[Hotspot, ...]:
    shares: dict[Hotspot, float] = collections.defaultdict(float)
    followed = sum(with_children for _, with_children in window)
    for hotspots, _ in window:
        for hotspot, share in hotspots.items():
            shares[hotspot] += share / (len(window) if hotspot.where in ("trainer", "thread") else max(followed, 1))
    common = sorted(shares, key=lambda hotspot: -shares[hotspot])[:_MAX_HOTSPOTS]
    return tuple(replace(hotspot, share=round(shares[hotspot], 3)) for hotspot in common)
