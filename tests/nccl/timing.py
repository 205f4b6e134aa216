"""The simulator's layouts with a clock: when each host issues each operation, and when its stream finishes it.

A host runs ahead through its step, and waits at the end for its stream. Each operation follows a kernel, and finishes
once every member's stream has come to it.
"""

import collections
import random

from nccl.simulator import FILE, SYNC_LINE

from whyhang.model import Frame, Hotspot, Pace, SampleWindow

KERNEL_S, LAUNCH_S, DELAY_LINE = 0.02, 0.001, 8
_WINDOWS, _STEPS = 8, 12


def run_step(layout, host_s, behind_s, speed):
    """`host_s` is each host's time before its first launch, and `behind_s` after its last. Returns the step's length,
    and for each rank how long its stream had work, and its host's own time."""
    queues = {layout.rank_at(position): collections.deque(layout.step_at(position)) for position in range(layout.size)}
    members = collections.defaultdict(set)
    for rank, ops in queues.items():
        for op in ops:
            members[op.group].add(rank)
    own = {rank: host_s[rank] + LAUNCH_S * len(ops) + behind_s[rank] for rank, ops in queues.items()}
    free = {rank: host_s[rank] + LAUNCH_S for rank in queues}
    while any(queues.values()):
        for rank, ops in queues.items():
            state_group = ({rank, ops[0].peer} if ops[0].peer is not None else members[ops[0].group]) if ops else ()
            have_come = state_group and all(
                queues[other] and queues[other][0].group == ops[0].group for other in state_group
            )
            if have_come and (ops[0].peer is None or queues[ops[0].peer][0].peer == rank):
                end = max(free[other] + KERNEL_S / speed[other] for other in state_group)
                for other in state_group:
                    free[other] = end
                    queues[other].popleft()
    length = max(*free.values(), *own.values())
    return length, {rank: (free[rank] - host_s[rank], own[rank]) for rank in queues}


def paces_of(layout, seed, source, late=None, behind=None, throttled=None):
    """`late` and `behind` give a rank's delay, before or after its launches. `source` is recorder or gpu."""
    dice, ranks = random.Random(seed), range(layout.size)
    speed = [0.5 if rank == throttled else 1 for rank in ranks]
    windows, delays = collections.defaultdict(list), collections.defaultdict(list)
    for number in range(_WINDOWS):
        steps = [
            run_step(
                layout,
                [dice.uniform(0, 0.004) + (late or {}).get(rank, 0) for rank in ranks],
                [(behind or {}).get(rank, 0) for rank in ranks],
                speed,
            )
            for _ in range(_STEPS)
        ]
        length = sum(step for step, _ in steps)
        for rank in ranks:
            busy, own = (sum(times[rank][part] for _, times in steps) / length for part in (0, 1))
            busy = min(busy + dice.gauss(0, 0.03), 1)
            seen = (
                {"queued": busy}
                if source == "recorder"
                else {"gpu_busy": busy, "gpu_clock_mhz": int(1980 * speed[rank])}
            )
            # Each node has begun to count at its own moment.
            at_s = number * length + rank % 3 * 0.3
            windows[rank].append(SampleWindow(at_s, length, 80, _STEPS, _STEPS, {"sync": 1 - own}, **seen))
            delays[rank].append(own)
    return [Pace(rank, layout.size, True, "H100", tuple(windows[rank]), _hotspots(delays[rank][-1])) for rank in ranks]


def _hotspots(own):
    line, sync = (Frame(FILE, number, "train_step") for number in (DELAY_LINE, SYNC_LINE))
    return Hotspot((line,), "", "trainer", own), Hotspot((sync,), "sync", "trainer", 1 - own)
