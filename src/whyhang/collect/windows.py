"""Sampling this machine's ranks for a few steps: their stacks, their system calls, their counters and their GPUs."""

import collections
import contextlib
import logging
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
from whyhang.collect.gpu_work import uses_device
from whyhang.collect.hotspots import Hotspots, summarise_traces
from whyhang.collect.probe_files import ProbeFolder, Status
from whyhang.collect.profiles import Profiler
from whyhang.collect.syscalls import sleeps_in
from whyhang.model import Gpu, SampleWindow
from whyhang.model.debugging import suppressed

logger = logging.getLogger(__name__)

MIN_WINDOW_S = 2.0
_SAMPLES_PER_WINDOW = 80
"""The rate is chosen to give this many stacks, so that a long window costs no more than a short one."""
_MAX_RATE_HZ = 40
"""The rate that gives those stacks in the shortest window."""
_ITERATIONS_PER_WINDOW = 5
"""Where there are counters, a window lasts until every rank has made this many steps."""
_COUNTERS_POLL_S = 0.25
# A window whose steps do not come is given up after this many times its expected length, within these bounds.
_LIMIT_FACTOR = 4
_MIN_LIMIT_S = 30.0
_MAX_LIMIT_S = 600.0
_PROFILER_MARGIN_S = 2
"""How much longer than the window's limit py-spy runs, if we do not stop it."""
_GPU_DEADLINE_S = 2.0
_GPU_MARGIN_S = 1
_MAX_GPU_READINGS = 16
_GPU_PAUSE_S = 0.5
"""The pause before the first reading of the GPUs. Each is longer by this much, so that few cover a long window."""


class SampledRank(NamedTuple):
    """A rank of this machine that is to be sampled."""

    pid: int
    rank: int
    world_size: int
    uses_gpu: bool = False
    uuids: Sequence[str] = ()
    """The UUIDs of its GPUs, without the `GPU-`."""


class RankSample(NamedTuple):
    """What one sample window showed of one rank, or why it showed nothing."""

    window: SampleWindow | None = None
    hotspots: Hotspots | None = None
    on_device: bool = False
    gpu: str | None = None
    """The name of its GPU's model."""
    failure: str | None = None


class WindowPlan(NamedTuple):
    """How to sample one window."""

    at_s: float
    """The time since the job was first seen to train."""
    expected_s: float = MIN_WINDOW_S
    """How long the window is expected to last. A window of long steps is sampled at a lower rate."""
    with_children: Collection[int] = ()
    """The pids of the ranks whose children are sampled too."""


def sample_window(
    ranks: Sequence[SampledRank], *, probes: ProbeFolder | None, plan: WindowPlan, cancelled: threading.Event
) -> list[RankSample]:
    """Sample the ranks for one window, and return a result for each, or none if it was cancelled or a rank ended.

    With counters, the window lasts until every rank has made a few steps.
    """
    rate_hz = max(min(round(_SAMPLES_PER_WINDOW / plan.expected_s), _MAX_RATE_HZ), 1)
    limit_s = plan.expected_s
    if probes:
        limit_s = min(max(_LIMIT_FACTOR * plan.expected_s, _MIN_LIMIT_S), _MAX_LIMIT_S)
    with contextlib.ExitStack() as cleanup:
        profilers = []
        for rank in ranks:
            with_children = rank.pid in plan.with_children
            try:
                profiler = Profiler(
                    rank.pid, rate_hz=rate_hz, limit_s=limit_s + _PROFILER_MARGIN_S, with_children=with_children
                )
            except OSError as error:
                logger.debug("Cannot start py-spy: %r", error)
                return [RankSample(failure=error.strerror) for _ in ranks]
            cleanup.callback(profiler.close)
            profilers.append(profiler)
        trackers = [_RankTracker(rank, probes) for rank in ranks]
        is_over = threading.Event()
        cleanup.callback(is_over.set)
        gpu_task = Task(lambda: _sample_gpus(is_over) if any(rank.uses_gpu for rank in ranks) else [])
        if probes:
            probes.note_sampling(True)
            cleanup.callback(probes.note_sampling, False)

        length_s = _follow(trackers, rate_hz=rate_hz, limit_s=limit_s, cancelled=cancelled)
        is_over.set()
        if cancelled.is_set() or any(_has_ended(rank.pid) for rank in ranks):
            return []

        for profiler in profilers:
            profiler.stop()
        windows = [tracker.window(plan.at_s, length_s) for tracker in trackers]
        gpus: list[Gpu] = []
        with suppressed(TimeoutError):
            gpus = gpu_task.result(_GPU_DEADLINE_S + _GPU_MARGIN_S)
        return [
            _rank_sample(tracker, profiler=profiler, window=window, gpus=gpus)
            for tracker, profiler, window in zip(trackers, profilers, windows, strict=True)
        ]


class _RankTracker:
    """What is seen of one rank during a window without its stacks: its counters and its system calls."""

    def __init__(self, rank: SampledRank, probes: ProbeFolder | None) -> None:
        self.rank = rank
        self._probes = probes
        self._calls: collections.Counter[str | None] = collections.Counter()
        self.first_status = self._status()
        self._first_runnable_s = procfs.scheduler_times(rank.pid).runnable_s

    def _status(self) -> Status | None:
        return self._probes.status(self.rank.pid) if self._probes else None

    def note_system_call(self) -> None:
        self._calls[sleeps_in(self.rank.pid)] += 1

    def iterations(self) -> int:
        """Return how far the rank has come in this window, by the best counter that it has."""
        first = self.first_status
        now = self._status()
        if first is None or now is None:
            return 0
        if now.steps:
            return now.steps - first.steps
        if now.iterations != first.iterations:
            return now.iterations - first.iterations
        return now.collectives - first.collectives

    def window(self, at_s: float, length_s: float) -> SampleWindow:
        """Return the window, without what the stacks and the GPU show."""
        first = self.first_status
        now = self._status()
        runnable_s = procfs.scheduler_times(self.rank.pid).runnable_s - self._first_runnable_s
        window = SampleWindow(
            at_s=round(at_s, 1),
            length_s=round(length_s, 1),
            samples=0,
            iterations=self.iterations(),
            calls=self._call_shares(),
            awaits_core=round(runnable_s / length_s, 2),
        )
        if first is None or now is None:
            return window
        gc_s = (now.collecting_ms - first.collecting_ms) / 1e3
        checks = now.recorder_checks - first.recorder_checks
        checks_queued = now.recorder_checks_queued - first.recorder_checks_queued
        return replace(
            window,
            steps=now.steps - first.steps,
            gc_share=round(min(gc_s / length_s, 1), 2),
            queued=round(checks_queued / checks, 2) if checks else None,
        )

    def _call_shares(self) -> dict[str, float] | None:
        """Return the share of each kind of system call, or None if the kernel did not always show them."""
        if None in self._calls:
            return None
        total = self._calls.total()
        return {kind: round(count / total, 2) for kind, count in self._calls.items() if kind}


def _follow(trackers: Sequence[_RankTracker], *, rate_hz: int, limit_s: float, cancelled: threading.Event) -> float:
    """Sample the ranks' system calls until the window is over, and return its length."""
    began_at = time.monotonic()
    check_at = began_at + MIN_WINDOW_S
    # The pauses are random, so that the samples do not keep time with the job's steps.
    while not cancelled.wait(random.uniform(0.5, 1.5) / rate_hz):
        now = time.monotonic()
        if now - began_at >= limit_s:
            break
        for tracker in trackers:
            tracker.note_system_call()
        if now >= check_at:
            if all(tracker.iterations() >= _ITERATIONS_PER_WINDOW for tracker in trackers):
                break
            check_at = now + _COUNTERS_POLL_S
    return time.monotonic() - began_at


def _has_ended(pid: int) -> bool:
    entry = procfs.stat(pid)
    return entry is None or entry.ended


def _sample_gpus(is_over: threading.Event) -> list[Gpu]:
    """Read the GPUs again and again, and return every reading. NVML gives the mean of up to the last second."""
    readings: list[Gpu] = []
    for number in range(1, _MAX_GPU_READINGS + 1):
        if is_over.wait(number * _GPU_PAUSE_S):
            break
        gpus = read_gpus(_GPU_DEADLINE_S).gpus
        if not gpus:
            break
        readings += gpus
    return readings


def _rank_sample(tracker: _RankTracker, *, profiler: Profiler, window: SampleWindow, gpus: Sequence[Gpu]) -> RankSample:
    """Add a rank's stacks and its GPU's readings to its window."""
    rank = tracker.rank
    try:
        summary = summarise_traces(rank.pid, profiler.traces())
    except OSError as error:
        logger.debug("No stacks of rank %s: %r", rank.rank, error)
        return RankSample(failure=error.strerror)
    window = replace(window, samples=summary.samples, inside=summary.inside, workers_busy=summary.workers_busy)
    if tracker.first_status is None:
        window = replace(window, iterations=summary.iterations)
    if not summary.trains_on_main:  # These two are of the main thread.
        window = replace(window, calls=None, awaits_core=0.0)

    readings = _readings_of_its_gpu(rank, gpus)
    if readings:
        busy = statistics.fmean(gpu.utilisation_percent or 0 for gpu in readings) / 100
        clock_mhz = max(gpu.clock_mhz or 0 for gpu in readings)
        window = replace(window, gpu_busy=round(busy, 2), gpu_clock_mhz=clock_mhz or None)
    return RankSample(
        window=window,
        hotspots=summary.hotspots,
        on_device=tracker.first_status.on_device if tracker.first_status else rank.uses_gpu,
        gpu=readings[0].name if readings else None,
    )


def _readings_of_its_gpu(rank: SampledRank, readings: Sequence[Gpu]) -> list[Gpu]:
    used = [gpu for gpu in readings if uses_device(rank.pid, rank.uuids, gpu)]
    if not used:
        return []
    # Many ranks leave a context on GPU 0 too. Its own is the one with the fewest users.
    own = min(used, key=lambda gpu: len(gpu.pids))
    return [gpu for gpu in used if gpu.index == own.index and gpu.utilisation_percent is not None]
