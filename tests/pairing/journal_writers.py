"""Ranks with made-up pids, which write real journals from this process, and the watch that follows them."""

from unittest import mock

import msgspec

from whyhang.cluster.exchange import Exchange
from whyhang.cluster.identity import Identity
from whyhang.collect.probe_files import Facts
from whyhang.probe import journal
from whyhang.probe.state import STATE
from whyhang.supervise.pairing_watch import PairingWatch

_FIRST_PID = 4_000_000
_CALLERS = tuple(("/job/train.py", 100 + depth, f"caller{depth}") for depth in range(20))


def call_at(line, size=4):
    return "all_reduce", (size,), "float32", (("/job/train.py", line, "main"), *_CALLERS)


GRADIENTS = call_at(10)
LOSS = call_at(20)


class Rank:
    def __init__(self, probes, rank, world, *, launch=0, came_at=1.0, address="tcp://127.0.0.1:1", groups=("0",)):
        self.pid = _FIRST_PID + 1000 * launch + rank
        self.steps = 0
        self._probes = probes
        self._came_at = came_at
        self.journal = journal.Journal()
        self.facts = Facts(
            rank=rank, world_size=world, address=address, joined=True, finished_at=None, new_groups=[], errors=[],
            members={name: list(range(world)) for name in groups}, child_exits={}, failures={}, versions={},
            environment={}, came_at=came_at,
        )  # fmt: skip
        self.save_facts()

    def save_facts(self):
        (self._probes.path / f"{self.pid}.facts").write_bytes(msgspec.json.encode(self.facts))

    def train(self, steps, calls=(GRADIENTS, LOSS), groups=("0",)):
        """Make these calls on each group, and then an optimizer step, so many times."""
        with (
            mock.patch.object(journal, "FOLDER", str(self._probes.path)),
            mock.patch.object(journal.os, "getpid", lambda: self.pid),
            mock.patch.multiple(STATE, came_at=self._came_at, steps=0, unsaved=False),
        ):
            for _ in range(steps):
                STATE.steps = self.steps
                for group in groups:
                    series = self.journal.series(group)
                    for op, shape, dtype, stack in calls:
                        self.journal.add(series, (op, shape, dtype), None, stack=stack)
                self.steps += 1


def watch_of(probes):
    alone = Identity(None, one_job=False, many_nodes=False)
    return PairingWatch(probes, Exchange(probes.path, alone, "node", notifies=False))
