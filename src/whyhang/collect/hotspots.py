"""From the stacks of one spell to where a rank's time went."""

import collections
import functools
import itertools
import linecache
import os
from collections.abc import Sequence
from typing import NamedTuple

from whyhang.collect import procfs
from whyhang.collect.profiles import Trace
from whyhang.collect.source import read_snippet
from whyhang.knowledge.pace import doing_in
from whyhang.knowledge.stacks import awaits_orders, in_loader_worker, in_training, is_housekeeping, own_code, own_stack
from whyhang.model import Hotspot, Stack
from whyhang.model.pace import Doing

Hotspots = dict[Hotspot, float]
"""The share of each, apart from the spot, whose own is left at zero."""
_MAX_FRAMES, _MAX_HOTSPOTS = 12, 64
_RARE = 0.03


class Seen(NamedTuple):
    samples: int
    iterations: int
    inside: dict[Doing, float]
    hotspots: Hotspots
    trains_on_main: bool
    workers_busy: float | None


def read_traces(pid: int, traces: Sequence[Trace]) -> Seen:
    """Raises OSError if there is no stack."""
    own = [trace for trace in traces if trace.pid == pid and trace.stacks]
    if not own:
        raise OSError(0, "py-spy read no stack")
    trainer = max(own, key=lambda trace: (_trains(trace), trace.main, sum(map(in_training, trace.stacks))))
    directory, count = procfs.link(f"/proc/{pid}/cwd"), len(trainer.stacks)

    @functools.cache
    def doing(stack: Stack) -> Doing:
        top = own_stack(stack)[:1]
        line = linecache.getline(os.path.join(directory, top[0].file), top[0].line) if top else ""
        snippets = (read_snippet(os.path.join(directory, f.file), f.file, f.line) for f in own_code(stack))
        return doing_in(stack, line, [snippet for snippet in snippets if snippet])

    hotspots: collections.Counter[Hotspot] = collections.Counter()
    for trace in traces:
        for stack, times in collections.Counter(trace.stacks).items():
            hotspot = Hotspot(own_code(stack)[:_MAX_FRAMES], "", "trainer", 0)
            if trace is trainer:
                hotspots[Hotspot(hotspot.stack, doing(stack), "trainer", 0)] += times
            elif hotspot.stack and not is_housekeeping(stack) and doing(stack) != "thread":
                is_a_worker = in_loader_worker(stack)
                where = "worker" if is_a_worker else "thread" if trace.pid == pid else "child"
                hotspots[Hotspot(hotspot.stack, doing(stack), where, 0)] += times  # type: ignore[arg-type]
    inside = collections.Counter(map(doing, trainer.stacks))
    linecache.clearcache()
    shares: dict[Doing, float] = {kind: round(times / count, 2) for kind, times in inside.items() if kind}
    common = {hotspot: times / count for hotspot, times in hotspots.most_common(_MAX_HOTSPOTS)}
    fetching = [not awaits_orders(stack) for trace in traces for stack in trace.stacks if in_loader_worker(stack)]
    busy = round(sum(fetching) / len(fetching), 2) if fetching else None
    return Seen(count, _iterations(trainer.stacks), shares, common, trainer.main or len(own) == 1, busy)


def _trains(trace: Trace) -> bool:
    """A late rank is seldom caught in a collective. But a main thread that leaves training to another stands still."""
    if trace.main:
        return len(set(trace.stacks)) > 1 or in_training(trace.stacks[0])
    return any(own_code(stack) and in_training(stack) for stack in set(trace.stacks))


def _iterations(stacks: Sequence[Stack]) -> int:
    """How often the outermost function that moves came back to its commonest line. It stands in for counters."""
    for depth in range(1, max(map(len, stacks)) + 1):
        frames = [stack[-depth:][0] for stack in stacks]
        commonest, times = collections.Counter(frames).most_common(1)[0]
        if times <= (1 - _RARE) * len(frames):
            return max(sum(frame == commonest for frame, _ in itertools.groupby(frames)) - 1, 0)
    return 0
