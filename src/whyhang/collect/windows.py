"""Sampling this machine's ranks for a few steps: their stacks, their system calls, their counters and their GPUs."""

import collections
import contextlib
import random
import statistics
import threading
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect import procfs
from whyhang.collect.deadline import Task
from whyhang.collect.gpu import read_gpus
from whyhang.collect.hotspots import Hotspots, read_traces
from whyhang.collect.probe_files import ProbeFolder, Status
from whyhang.collect.profiles import Profiler
from whyhang.collect.syscalls import sleeps_in
from whyhang.model import Gpu, SampleWindow

LEAST_S = 2.0
_SAMPLES, _MAX_RATE_HZ = 80, 40
_STEPS = 5
_LONGEST_S = 600.0
_GPU_DEADLINE_S = 2.0
_MAX_GPU_READINGS = 16


class Member(NamedTuple):
    pid: int
    rank: int
    world_size: int
    uses_gpu: bool = False
    uuids: Sequence[str] = ()


class Reading(NamedTuple):
    """Of one rank."""

    window: SampleWindow | None = None
    hotspots: Hotspots | None = None
    on_device: bool = False
    gpu: str | None = None
    failure: str | None = None


class Terms(NamedTuple):
    at_s: float
    expected_s: float = LEAST_S
    """A spell of long steps is sampled at a lower rate."""
    with_children: Collection[int] = ()
    """By pid."""


def sample_window(
    members: Sequence[Member], probes: ProbeFolder | None, terms: Terms, cancelled: threading.Event
) -> list[Reading]:
    """With counters, it lasts until every rank has made a few steps. Empty if it was cancelled, or a rank ended."""
    rate = max(min(round(_SAMPLES / terms.expected_s), _MAX_RATE_HZ), 1)
    limit_s = min(max(4 * terms.expected_s, 30.0), _LONGEST_S) if probes else terms.expected_s
    with contextlib.ExitStack() as exits:
        try:
            profilers = []
            for member in members:
                profilers.append(Profiler(member.pid, rate, limit_s + 2, member.pid in terms.with_children))
                exits.callback(profilers[-1].close)
        except OSError as error:
            return [Reading(failure=error.strerror)] * len(members)
        watches, over = [_Watch(member, probes) for member in members], threading.Event()
        exits.callback(over.set)
        gpus = Task(lambda: _read_gpus(over) if any(member.uses_gpu for member in members) else [])
        if probes:
            probes.note_sampling(True)
            exits.callback(probes.note_sampling, False)
        length_s = _follow(watches, rate, limit_s, cancelled)
        over.set()
        if cancelled.is_set() or any((entry := procfs.stat(m.pid)) is None or entry.ended for m in members):
            return []
        for profiler in profilers:
            profiler.stop()
        windows = [watch.window(terms.at_s, length_s) for watch in watches]
        seen: list[Gpu] = []
        with contextlib.suppress(TimeoutError):
            seen = gpus.result(_GPU_DEADLINE_S + 1)
        return [_reading(*parts, seen) for parts in zip(watches, profilers, windows, strict=True)]


def _follow(watches: Sequence["_Watch"], rate: int, limit_s: float, cancelled: threading.Event) -> float:
    began = time.monotonic()
    due = began + LEAST_S
    while not cancelled.wait(random.uniform(0.5, 1.5) / rate) and (now := time.monotonic()) - began < limit_s:
        for watch in watches:
            watch.calls[sleeps_in(watch.member.pid)] += 1
        if now >= due:
            if all(watch.iterations() >= _STEPS for watch in watches):
                break
            due = now + 0.25
    return time.monotonic() - began


class _Watch:
    """What is seen of one rank without its stacks."""

    def __init__(self, member: Member, probes: ProbeFolder | None) -> None:
        self.member, self._probes = member, probes
        self.calls: collections.Counter[str | None] = collections.Counter()
        self.first, self._delayed_s = self._status(), self._delay_s()

    def _status(self) -> Status | None:
        return self._probes.status(self.member.pid) if self._probes else None

    def _delay_s(self) -> float:
        """For how long its main thread has been ready to run, and had no core."""
        return sum(map(int, procfs.read(f"/proc/{self.member.pid}/schedstat").split()[1:2])) / 1e9

    def iterations(self) -> int:
        first, now = self.first, self._status()
        if first is None or now is None:
            return 0
        return (
            now.steps - first.steps
            if now.steps
            else now.iterations - first.iterations or now.collectives - first.collectives
        )

    def window(self, at_s: float, length_s: float) -> SampleWindow:
        count, first, now = self.calls.total(), self.first, self._status()
        calls = {kind: round(times / count, 2) for kind, times in self.calls.items() if kind}
        window = SampleWindow(
            round(at_s, 1), round(length_s, 1), 0, self.iterations(), calls=None if None in self.calls else calls
        )
        window = replace(window, awaits_core=round((self._delay_s() - self._delayed_s) / length_s, 2))
        if first is None or now is None:
            return window
        looks = now.looks - first.looks
        return replace(
            window,
            steps=now.steps - first.steps,
            collecting=round(min((now.collecting_ms - first.collecting_ms) / 1e3 / length_s, 1), 2),
            queued=round((now.queued_looks - first.queued_looks) / looks, 2) if looks else None,
        )


def _read_gpus(over: threading.Event) -> list[Gpu]:
    """NVML gives the mean of up to the last second."""
    seen: list[Gpu] = []
    for number in range(_MAX_GPU_READINGS):
        if over.wait(0.5 + number / 2) or not (gpus := read_gpus(_GPU_DEADLINE_S)[0]):
            break
        seen += gpus
    return seen


def _reading(watch: _Watch, profiler: Profiler, window: SampleWindow, gpus: Sequence[Gpu]) -> Reading:
    member = watch.member
    try:
        seen = read_traces(member.pid, profiler.traces())
    except OSError as error:
        return Reading(failure=error.strerror)
    window = replace(
        window,
        samples=seen.samples,
        inside=seen.inside,
        iterations=window.iterations if watch.first else seen.iterations,
    )
    window = replace(window, workers_busy=seen.workers_busy)
    if not seen.trains_on_main:
        window = replace(window, calls=None, awaits_core=0.0)
    own = [gpu for gpu in gpus if member.pid in gpu.pids or (gpu.uuid or "").removeprefix("GPU-") in member.uuids]
    # Many ranks leave a context on GPU 0 too. Its own is the one with the fewest users.
    index = min(own, key=lambda gpu: len(gpu.pids)).index if own else None
    if own := [gpu for gpu in own if gpu.index == index and gpu.utilisation_percent is not None]:
        busy = statistics.fmean(gpu.utilisation_percent or 0 for gpu in own) / 100
        window = replace(window, gpu_busy=round(busy, 2), gpu_clock_mhz=max(gpu.clock_mhz or 0 for gpu in own) or None)
    on_device = watch.first.on_device if watch.first else member.uses_gpu
    return Reading(window, seen.hotspots, on_device, own[0].name if own else None)
