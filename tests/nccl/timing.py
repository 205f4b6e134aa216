"""The simulator's layouts with a clock: when each host issues each operation, and when its stream finishes it.

A host runs ahead through its step, and waits at the end for its stream. Each operation follows a kernel, and finishes
once every member's stream has come to it.
"""

import collections
import random
from typing import NamedTuple

from nccl.simulator import FILE, SYNC_LINE

from whyhang.model import Frame, Hotspot, Pace, SampleWindow

KERNEL_S = 0.02
LAUNCH_S = 0.001
DELAY_LINE = 8
_WINDOWS = 8
_STEPS = 12


class StepTimes(NamedTuple):
    length_s: float
    busy_s: dict[int, float]
    """How long each rank's stream had work."""
    own_s: dict[int, float]
    """Each host's own time, in which it did not wait for its stream."""


def run_step(layout, host_s, behind_s, speed):
    """Time one step. `host_s` is each host's time before its first launch, and `behind_s` after its last."""
    queues = {layout.rank_at(position): collections.deque(layout.step_at(position)) for position in range(layout.size)}
    members = collections.defaultdict(set)
    for rank, ops in queues.items():
        for op in ops:
            members[op.group].add(rank)
    own_s = {rank: host_s[rank] + LAUNCH_S * len(ops) + behind_s[rank] for rank, ops in queues.items()}
    free_at = {rank: host_s[rank] + LAUNCH_S for rank in queues}
    while any(queues.values()):
        for rank, ops in queues.items():
            if not ops:
                continue
            op = ops[0]
            participants = members[op.group] if op.peer is None else {rank, op.peer}
            have_come = all(queues[other] and queues[other][0].group == op.group for other in participants)
            if have_come and (op.peer is None or queues[op.peer][0].peer == rank):
                end = max(free_at[other] + KERNEL_S / speed[other] for other in participants)
                for other in participants:
                    free_at[other] = end
                    queues[other].popleft()
    return StepTimes(
        length_s=max(*free_at.values(), *own_s.values()),
        busy_s={rank: free_at[rank] - host_s[rank] for rank in queues},
        own_s=own_s,
    )


def paces_of(layout, seed, source, late=None, behind=None, throttled=None):
    """Return each rank's `Pace`.

    `late` and `behind` give a rank's delay, before or after its launches. `source` is "recorder" or "gpu".
    """
    noise = random.Random(seed)
    ranks = range(layout.size)
    late_s = [(late or {}).get(rank, 0) for rank in ranks]
    behind_s = [(behind or {}).get(rank, 0) for rank in ranks]
    speed = [0.5 if rank == throttled else 1 for rank in ranks]
    windows = collections.defaultdict(list)
    own_share = {}
    for number in range(_WINDOWS):
        steps = []
        for _ in range(_STEPS):
            host_s = [noise.uniform(0, 0.004) + late_s[rank] for rank in ranks]
            steps.append(run_step(layout, host_s=host_s, behind_s=behind_s, speed=speed))
        length_s = sum(step.length_s for step in steps)
        for rank in ranks:
            own_share[rank] = sum(step.own_s[rank] for step in steps) / length_s
            busy_share = sum(step.busy_s[rank] for step in steps) / length_s
            busy_share = min(busy_share + noise.gauss(0, 0.03), 1)
            if source == "recorder":
                seen = {"queued": busy_share}
            else:
                seen = {"gpu_busy": busy_share, "gpu_clock_mhz": int(1980 * speed[rank])}
            window = SampleWindow(
                at_s=number * length_s + rank % 3 * 0.3,  # Each node has begun to count at its own moment.
                length_s=length_s,
                samples=80,
                iterations=_STEPS,
                steps=_STEPS,
                inside={"sync": 1 - own_share[rank]},
                **seen,
            )
            windows[rank].append(window)
    return [
        Pace(
            rank,
            layout.size,
            on_device=True,
            gpu="H100",
            windows=tuple(windows[rank]),
            hotspots=_hotspots(own_share[rank]),
        )
        for rank in ranks
    ]


def _hotspots(own_share):
    return (
        Hotspot(stack=(Frame(FILE, DELAY_LINE, "train_step"),), doing="", where="trainer", share=own_share),
        Hotspot(stack=(Frame(FILE, SYNC_LINE, "train_step"),), doing="sync", where="trainer", share=1 - own_share),
    )
