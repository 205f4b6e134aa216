"""Where a late rank spends the time that its peers do not, and on what."""

import collections
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.knowledge.pace import waiting_in_backward
from whyhang.knowledge.packages import package_of
from whyhang.model import Frame, Hotspot, Pace, SampleWindow, Straggler
from whyhang.model.pace import Doing, Reason

_HELPERS_OF: dict[Doing, tuple[str, ...]] = {
    "loader": ("worker",),
    "thread": ("thread", "worker", "child"),
    "child": ("child",),
}
"""The helpers that the training thread may be waiting for, as `Hotspot.where` names them, by what it is doing."""
_REASONS: dict[Doing, Reason] = {"loader": "loader", "thread": "thread", "child": "child", "io": "io", "gc": "gc"}

_PART_FOR_A_REASON = 1 / 2
"""How much of a delay something must account for to be named as its reason, or as the call in which it arises."""
_PART_FOR_A_LINE = 1 / 4
"""How much of a delay a single line must account for to be named, in the training thread or in a helper."""
_PART_FOR_A_HOST = 1 / 3
"""How much of a delay that was measured on a device the host must account for, to be blamed at all."""

_CONTENTION_WEIGHT = 2 / 3
"""How much of the time spent waiting for a core counts towards naming that as the reason."""
_ALWAYS_SHARE = 0.97
"""A frame that is a caller for this share of the time, such as `main`, says nothing about where the time goes."""
_FLAT_OUT_SHARE = 0.8
"""A helper that spends this share of its time on one line works as fast as it can."""
_MAX_PEERS = 16
"""How many peers' helpers are compared with the late rank's, so that the cost does not grow with the job."""


class WindowPair(NamedTuple):
    """One of the late rank's sample windows, and the typical rank's from about the same time."""

    own: SampleWindow
    typical: SampleWindow


class _Excess(NamedTuple):
    """A line, and the share of time that the late rank spends there and the typical one does not."""

    at: Frame | None
    share: float


class _HelperLine(NamedTuple):
    """A line in a loader worker, thread or child process of the late rank."""

    hotspot: Hotspot
    excess: float
    """The share of time by which it is busier there than any peer's helpers are."""


def locate(pace: Pace, *, peers: Sequence[Pace], pairs: Sequence[WindowPair], share: float) -> Straggler | None:
    """Return where and why a rank loses this share of the time, or None if it does nothing that its peers do not.

    `peers` begins with the typical rank.
    """
    own = _working_time(pace)
    typical = _working_time(peers[0])
    extra_work = max(sum(own.values()) - sum(typical.values()), 0)
    excess = _place_of_excess(pace, own=own, typical=typical, extra_work=extra_work)
    if pace.on_device:
        if excess.share < share * _PART_FOR_A_HOST:
            return None
        share = round(min(share, max(extra_work, excess.share)), 2)
    straggler = Straggler((pace.rank,), share, excess.at)

    doing = _doing_at(excess.at, own, typical)
    if doing == "gc" or _accounts_for(share, pairs, lambda window: window.gc_share):
        return replace(straggler, reason="gc")

    helpers = _helper_lines(pace, peers, _HELPERS_OF.get(doing, ()))
    if doing == "loader":
        share = round(min(share, _slack_of_loaders(pace, peers)), 2)
        straggler = replace(straggler, share_of_time=share)
    elif _work_flat_out_alike(helpers, share):
        return None
    if helper := _awaited_helper(helpers, share):
        return replace(straggler, at=helper.stack[0], reason=_REASONS.get(helper.doing, ""), within=helper.where)
    return replace(straggler, reason=_reason(doing, pairs, share))


def _reason(doing: Doing, pairs: Sequence[WindowPair], share: float) -> Reason:
    """Return the reason that the stack shows, or else the one that the kernel's counters do."""
    if doing in _REASONS:
        return _REASONS[doing]
    if _accounts_for(share, pairs, lambda window: (window.calls or {}).get("io", 0)):
        return "io"
    if _accounts_for(share, pairs, lambda window: window.awaits_core * _CONTENTION_WEIGHT):
        return "core"
    return ""


def _accounts_for(share: float, pairs: Sequence[WindowPair], measure: Callable[[SampleWindow], float]) -> bool:
    """Whether the late rank has so much more of some measure than the typical one that this is its reason."""
    difference = statistics.fmean(measure(pair.own) - measure(pair.typical) for pair in pairs)
    return difference >= share * _PART_FOR_A_REASON


def _trainer_hotspots(pace: Pace) -> list[Hotspot]:
    return [hotspot for hotspot in pace.hotspots if hotspot.where == "trainer"]


def _working_time(pace: Pace) -> dict[Hotspot, float]:
    """Return the training thread's share of time at each hotspot, less that spent waiting for a peer or its device.

    The keys have their own share set to 0, so that they are equal between ranks.
    """
    working_part: dict[Doing, float] = {
        "collective": 0,
        "backward": _computing_part_of_backward(pace),
        "sync": 0 if pace.on_device else 1,
    }
    shares = {}
    for hotspot in _trainer_hotspots(pace):
        shares[replace(hotspot, share=0)] = hotspot.share * working_part.get(hotspot.doing, 1)
    return shares


def _computing_part_of_backward(pace: Pace) -> float:
    in_backward = sum(window.inside.get("backward", 0) for window in pace.windows)
    if not in_backward or pace.on_device:
        return 0
    return 1 - sum(waiting_in_backward(window) for window in pace.windows) / in_backward


def _place_of_excess(
    pace: Pace, *, own: dict[Hotspot, float], typical: dict[Hotspot, float], extra_work: float
) -> _Excess:
    """Return the innermost line under which half the extra work is done, or else the one line that has most of it."""
    under: dict[Frame, float] = collections.defaultdict(float)  # The excess in a line and in all that it calls.
    on: dict[Frame, float] = collections.defaultdict(float)  # The excess in the line itself.
    depths: dict[Frame, int] = {}
    signed_shares = [*own.items(), *((hotspot, -share) for hotspot, share in typical.items())]
    for hotspot, share in signed_shares:
        for index, frame in enumerate(dict.fromkeys(hotspot.stack)):
            under[frame] += share
            on[frame] += share if index == 0 else 0
            depths[frame] = max(depths.get(frame, 0), len(hotspot.stack) - index)

    if extra_work > 0:
        large = [frame for frame in under if under[frame] >= extra_work * _PART_FOR_A_REASON]
        telling = [frame for frame in large if not _is_always_a_caller(frame, pace)]
        if telling:
            innermost = max(telling, key=lambda frame: (depths[frame], under[frame]))
            return _Excess(innermost, under[innermost])

    if on:
        busiest = max(on, key=lambda frame: on[frame])
        if on[busiest] > 0 and on[busiest] >= extra_work * _PART_FOR_A_LINE:
            return _Excess(busiest, on[busiest])
    return _Excess(None, 0.0)


def _is_always_a_caller(frame: Frame, pace: Pace) -> bool:
    hotspots = _trainer_hotspots(pace)
    as_caller = sum(hotspot.share for hotspot in hotspots if frame in hotspot.stack[1:])
    return as_caller >= _ALWAYS_SHARE * sum(hotspot.share for hotspot in hotspots)


def _doing_at(at: Frame | None, own: dict[Hotspot, float], typical: dict[Hotspot, float]) -> Doing:
    """Return what the late rank does under a line, where it differs most from the typical one."""
    under_it = [hotspot for hotspot in own if at in hotspot.stack]
    if not under_it:
        return ""
    return max(under_it, key=lambda hotspot: own[hotspot] - typical.get(hotspot, 0)).doing


def _slack_of_loaders(pace: Pace, peers: Sequence[Pace]) -> float:
    """Return the share by which the peers' loader workers are less busy than the late rank's.

    Among loaders that all work flat out, the one that started last stays last. That costs nothing.
    """
    of_peers = _mean_workers_busy(peers)
    if of_peers is None:
        return 0.0
    return 1 - of_peers / (_mean_workers_busy([pace]) or 1)


def _mean_workers_busy(paces: Sequence[Pace]) -> float | None:
    known = [window.workers_busy for pace in paces for window in pace.windows if window.workers_busy is not None]
    return statistics.fmean(known) if known else None


def _work_flat_out_alike(helpers: Sequence[_HelperLine], share: float) -> bool:
    """Whether the rank's helpers work flat out, as its peers' do. As with loaders, it then only started last."""
    if not helpers or helpers[0].excess >= share * _PART_FOR_A_LINE:
        return False
    return any(helper.hotspot.share >= _FLAT_OUT_SHARE for helper in helpers)


def _helper_lines(pace: Pace, peers: Sequence[Pace], kinds: Sequence[str]) -> list[_HelperLine]:
    """Return the lines on which a rank's helpers of these kinds spend time, the greatest excess first."""
    has_user_code = any(package_of(frame.file) is None for hotspot in pace.hotspots for frame in hotspot.stack)

    def helper_hotspots(rank: Pace) -> list[Hotspot]:
        return [hotspot for hotspot in rank.hotspots if hotspot.where in kinds and hotspot.stack]

    def share_by_line(rank: Pace) -> dict[Frame, float]:
        shares: dict[Frame, float] = collections.defaultdict(float)
        for hotspot in helper_hotspots(rank):
            line = hotspot.stack[0]
            if package_of(line.file) is None or not has_user_code:
                shares[line] += hotspot.share
        return shares

    first_hotspot: dict[Frame, Hotspot] = {}
    for hotspot in helper_hotspots(pace):
        first_hotspot.setdefault(hotspot.stack[0], hotspot)

    of_peers = [share_by_line(peer) for peer in peers[:_MAX_PEERS]]
    lines = []
    for line, share in share_by_line(pace).items():
        busiest_peer = max(shares.get(line, 0) for shares in of_peers)
        lines.append(_HelperLine(first_hotspot[line], share - busiest_peer))
    return sorted(lines, key=lambda helper: -helper.excess)


def _awaited_helper(helpers: Sequence[_HelperLine], share: float) -> Hotspot | None:
    """Return the hotspot of the helper that the rank waits for, unless another helper has as good a claim."""
    if not helpers:
        return None
    least_excess = max(share * _PART_FOR_A_LINE, helpers[0].excess / 2)
    rivals = [helper.hotspot for helper in helpers if helper.excess >= least_excess]
    # All loader workers are one helper. Threads and children are told apart by their outermost function.
    identities = {"worker" if hotspot.where == "worker" else hotspot.stack[-1].function for hotspot in rivals}
    return rivals[0] if len(identities) == 1 else None
