"""Where a late rank spends the time that its peers do not, and on what."""

import collections
import statistics
from collections.abc import Callable, Sequence

from whyhang.knowledge.pace import waiting_in_backward
from whyhang.knowledge.packages import package_of
from whyhang.model import Frame, Hotspot, Pace, SampleWindow, Straggler
from whyhang.model.pace import Reason

Pairs = Sequence[tuple[SampleWindow, SampleWindow]]
"""The late rank's spells, each with a usual rank's."""
_HELPERS = {"loader": ("worker",), "thread": ("thread", "worker", "child"), "child": ("child",)}
_ALWAYS, _FLAT_OUT = 0.97, 0.8
_MAX_PEERS = 16


def locate(pace: Pace, peers: Sequence[Pace], pairs: Pairs, share: float) -> Straggler | None:
    """`peers` begins with the usual rank. None where it is late, but is seen to do nothing that they do not."""
    own, theirs = _own_time(pace), _own_time(peers[0])
    lead = max(sum(own.values()) - sum(theirs.values()), 0)
    at, excess = _place(own, theirs, pace.hotspots, lead)
    if pace.on_device:
        if excess < share / 3:
            return None
        share = round(min(share, max(lead, excess)), 2)

    def more(measure: Callable[[SampleWindow], float]) -> bool:
        return statistics.fmean(measure(mine) - measure(other) for mine, other in pairs) >= share / 2

    there = [hotspot for hotspot in own if at in hotspot.stack]
    doing = max(there, key=lambda hotspot: own[hotspot] - theirs.get(hotspot, 0)).doing if there else ""
    if doing == "gc" or more(lambda window: window.collecting):
        return Straggler((pace.rank,), share, at, "gc")
    helpers = _helpers(pace, peers, _HELPERS.get(doing, ()))
    if doing == "loader":
        share = round(min(share, _slack_of_loaders(pace, peers)), 2)
    elif helpers and helpers[0][1] < share / 4 and any(hotspot.share >= _FLAT_OUT for hotspot, _ in helpers):
        return None  # As with loaders.
    if helper := _awaited(helpers, share):
        return Straggler((pace.rank,), share, helper.stack[0], _reason(helper.doing), helper.where)
    reason = _reason(doing)
    if not reason and more(lambda window: (window.calls or {}).get("io", 0)):
        reason = "io"
    elif not reason and more(lambda window: window.awaits_core * 2 / 3):
        reason = "core"
    return Straggler((pace.rank,), share, at, reason)


def _reason(doing: str) -> Reason:
    reasons: tuple[Reason, ...] = ("loader", "thread", "child", "io", "gc")
    return next((reason for reason in reasons if reason == doing), "")


def _own_time(pace: Pace) -> dict[Hotspot, float]:
    """The spots of its training thread, without the time in which that waited for a peer or for its device."""
    backward = sum(window.inside.get("backward", 0) for window in pace.windows)
    computing = 1 - sum(map(waiting_in_backward, pace.windows)) / backward if backward and not pace.on_device else 0
    weights = {"collective": 0, "backward": computing, "sync": not pace.on_device}
    hotspots = (hotspot for hotspot in pace.hotspots if hotspot.where == "trainer")
    return {Hotspot(s.stack, s.doing, s.where, 0): s.share * weights.get(s.doing, 1) for s in hotspots}


def _place(
    own: dict[Hotspot, float], theirs: dict[Hotspot, float], hotspots: Sequence[Hotspot], lead: float
) -> tuple[Frame | None, float]:
    """The innermost line under which half of its lead is spent, or else the one line that has the most of it."""
    under: dict[Frame, float] = collections.defaultdict(float)
    on: dict[Frame, float] = collections.defaultdict(float)
    depths: dict[Frame, int] = {}
    for table, failure_signal in ((own, 1), (theirs, -1)):
        for hotspot, share in table.items():
            for place, frame in enumerate(dict.fromkeys(hotspot.stack)):
                under[frame] += failure_signal * share
                on[frame] += failure_signal * share * (place == 0)
                depths[frame] = max(depths.get(frame, 0), len(hotspot.stack) - place)
    everything = sum(hotspot.share for hotspot in hotspots if hotspot.where == "trainer")

    def is_always_there(frame: Frame) -> bool:
        within = (hotspot.share for hotspot in hotspots if hotspot.where == "trainer" and frame in hotspot.stack[1:])
        return sum(within) >= _ALWAYS * everything

    large = [frame for frame in under if under[frame] >= lead / 2 > 0 and not is_always_there(frame)]
    if at := max(large, key=lambda frame: (depths[frame], under[frame]), default=None):
        return at, under[at]
    at = max(on, key=on.__getitem__, default=None)
    return (at, on[at]) if at and on[at] >= lead / 4 and on[at] > 0 else (None, 0.0)


def _slack_of_loaders(pace: Pace, peers: Sequence[Pace]) -> float:
    """Among loaders that all work flat out, the one that started last stays last. That costs nothing."""

    def busy(paces: Sequence[Pace]) -> float | None:
        known = [window.workers_busy for one in paces for window in one.windows if window.workers_busy is not None]
        return statistics.fmean(known) if known else None

    theirs = busy(peers)
    return 0.0 if theirs is None else 1 - theirs / (busy([pace]) or 1)


def _helpers(pace: Pace, peers: Sequence[Pace], kinds: Sequence[str]) -> list[tuple[Hotspot, float]]:
    """The lines of its workers, threads or children, each with the share by which it is busier there than a peer's."""
    has_own_code = any(package_of(frame.file) is None for hotspot in pace.hotspots for frame in hotspot.stack)

    def lines(one: Pace) -> dict[Frame, float]:
        shares: dict[Frame, float] = collections.defaultdict(float)
        for hotspot in one.hotspots:
            if (
                hotspot.where in kinds
                and hotspot.stack
                and (package_of(hotspot.stack[0].file) is None or not has_own_code)
            ):
                shares[hotspot.stack[0]] += hotspot.share
        return shares

    own, theirs = lines(pace), list(map(lines, peers[:_MAX_PEERS]))
    hotspots = {
        hotspot.stack[0]: hotspot for hotspot in pace.hotspots[::-1] if hotspot.where in kinds and hotspot.stack
    }
    found = ((hotspots[line], share - max(peer.get(line, 0) for peer in theirs)) for line, share in own.items())
    return sorted(found, key=lambda pair: -pair[1])


def _awaited(helpers: Sequence[tuple[Hotspot, float]], share: float) -> Hotspot | None:
    """Unless another has as good a claim."""
    rivals = [hotspot for hotspot, lead in helpers if lead >= max(share / 4, helpers[0][1] / 2)]
    tasks = {hotspot.where if hotspot.where == "worker" else hotspot.stack[-1].function for hotspot in rivals}
    return rivals[0] if len(tasks) == 1 else None
