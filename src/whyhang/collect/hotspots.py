"""Working out where a rank's time went, from the stacks of one sample window."""

import collections
import functools
import itertools
import linecache
import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from whyhang.collect import procfs
from whyhang.collect.profiles import Trace
from whyhang.collect.source import read_snippet
from whyhang.knowledge.pace import doing_in
from whyhang.knowledge.stacks import awaits_orders, in_loader_worker, in_training, is_housekeeping, own_code, own_stack
from whyhang.model import Hotspot, Stack
from whyhang.model.pace import Doing

Hotspots = dict[Hotspot, float]
"""The share of the window at each hotspot. The key's own `share` is left at zero, so that windows can be added up."""

# These bound the size of what is kept of one window.
_MAX_FRAMES = 12
_MAX_HOTSPOTS = 64
_RARE_SHARE = 0.03
"""A function that is away from one line for less than this share of the samples counts as standing still."""


class TraceSummary(NamedTuple):
    """What the stacks of one window show of one rank."""

    samples: int
    """The number of stacks of the thread that trains."""
    iterations: int
    inside: dict[Doing, float]
    """The share of those stacks that were inside each kind of call."""
    hotspots: Hotspots
    trains_on_main: bool
    workers_busy: float | None
    """The share of the time in which its loader's workers worked, where they were sampled."""


def summarise_traces(pid: int, traces: Sequence[Trace]) -> TraceSummary:
    """Summarise the traces of a rank and of its children. Raise OSError if the rank has no stack."""
    own = [trace for trace in traces if trace.pid == pid and trace.stacks]
    if not own:
        raise OSError(0, "py-spy read no stack")
    trainer = max(own, key=_likeness_to_a_trainer)
    samples = len(trainer.stacks)
    doing = functools.cache(functools.partial(_doing, procfs.link(f"/proc/{pid}/cwd")))
    hotspots = _count_hotspots(traces, trainer, doing)
    inside = collections.Counter(map(doing, trainer.stacks))
    linecache.clearcache()
    return TraceSummary(
        samples=samples,
        iterations=_count_iterations(trainer.stacks),
        inside={kind: round(count / samples, 2) for kind, count in inside.items() if kind},
        hotspots={hotspot: count / samples for hotspot, count in hotspots.most_common(_MAX_HOTSPOTS)},
        trains_on_main=trainer.main or len(own) == 1,
        workers_busy=_workers_busy(traces),
    )


def _likeness_to_a_trainer(trace: Trace) -> tuple[bool, bool, int]:
    """Return the key by which the thread that trains sorts last."""
    samples_in_training = sum(map(in_training, trace.stacks))
    return _may_train(trace), trace.main, samples_in_training


def _may_train(trace: Trace) -> bool:
    """Whether a thread may be the one that trains.

    A late rank is seldom caught in a collective. But a main thread that leaves training to another stands still.
    """
    if trace.main:
        return len(set(trace.stacks)) > 1 or in_training(trace.stacks[0])
    return any(own_code(stack) and in_training(stack) for stack in set(trace.stacks))


def _doing(directory: str, stack: Stack) -> Doing:
    """Return what a stack is inside, by its frames and their source."""
    line = ""
    if frames := own_stack(stack):
        line = linecache.getline(os.path.join(directory, frames[0].file), frames[0].line)
    snippets = []
    for frame in own_code(stack):
        if snippet := read_snippet(os.path.join(directory, frame.file), frame.file, frame.line):
            snippets.append(snippet)
    return doing_in(stack, line, snippets)


def _count_hotspots(
    traces: Sequence[Trace], trainer: Trace, doing: Callable[[Stack], Doing]
) -> collections.Counter[Hotspot]:
    """Count the samples at each hotspot.

    A thread that does not train counts only while it is in the user's code, and waits for no other thread.
    """
    hotspots: collections.Counter[Hotspot] = collections.Counter()
    for trace in traces:
        for stack, count in collections.Counter(trace.stacks).items():
            frames = own_code(stack)[:_MAX_FRAMES]
            if trace is not trainer and (not frames or is_housekeeping(stack) or doing(stack) == "thread"):
                continue
            hotspots[Hotspot(stack=frames, doing=doing(stack), where=_where(stack, trace, trainer), share=0)] += count
    return hotspots


def _where(stack: Stack, trace: Trace, trainer: Trace) -> Literal["trainer", "worker", "thread", "child"]:
    if trace is trainer:
        return "trainer"
    if in_loader_worker(stack):
        return "worker"
    return "thread" if trace.pid == trainer.pid else "child"


def _workers_busy(traces: Sequence[Trace]) -> float | None:
    stacks = [stack for trace in traces for stack in trace.stacks if in_loader_worker(stack)]
    if not stacks:
        return None
    working = sum(not awaits_orders(stack) for stack in stacks)
    return round(working / len(stacks), 2)


def _count_iterations(stacks: Sequence[Stack]) -> int:
    """Return how often the outermost function that moves came back to its commonest line.

    This stands in for the probe's counters.
    """
    deepest = max(map(len, stacks))
    for depth in range(1, deepest + 1):
        # Stacks have their innermost frame first. One that is not this deep gives that frame.
        frames = [stack[-min(depth, len(stack))] for stack in stacks]
        commonest, count = collections.Counter(frames).most_common(1)[0]
        if count <= (1 - _RARE_SHARE) * len(frames):
            visits = sum(frame == commonest for frame, _ in itertools.groupby(frames))
            return visits - 1
    return 0
