"""What one node asks of the shared folder, as the number of nodes grows. The kernel does the counting (inotify).

The node is a real `whyhang run` of a real training loop, on torch's `fake` backend, which lets one process be rank 0
of many. The other nodes are their heartbeat files, rewritten by this script as often as real ones are.
"""

import argparse
import collections
import contextlib
import ctypes
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from whyhang.cluster import heartbeats
from whyhang.cluster.membership import NodeRanks

JOB = """
import os, sys, time, torch
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=int(sys.argv[1]))
optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), lr=0.1)
for step in range(10**9):
    while os.path.exists("stall"):
        time.sleep(0.1)
    optimizer.step()
    time.sleep(0.05)
    if step == 40:
        open("training", "w").close()
"""
# From inotify(7).
IN_CLOSE_WRITE = 0x8
IN_CLOSE_NOWRITE = 0x10
IN_Q_OVERFLOW = 0x4000
IN_ISDIR = 0x40000000
INOTIFY_EVENT = struct.Struct("4xI4xI")  # The mask, and the length of the name that follows.


class AccessCounter:
    """Counts the listings of a folder, and the reads and writes of its files, except the peers' writes."""

    def __init__(self, folder):
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK)
        assert libc.inotify_add_watch(self._events, bytes(folder), IN_CLOSE_WRITE | IN_CLOSE_NOWRITE) >= 0
        self.counts = collections.Counter()

    def drain(self):
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._events, 1 << 16):
                while data:
                    mask, name_size = INOTIFY_EVENT.unpack_from(data)
                    end = INOTIFY_EVENT.size + name_size
                    self._count(mask, name=data[INOTIFY_EVENT.size : end])
                    data = data[end:]

    def _count(self, mask, name):
        assert not mask & IN_Q_OVERFLOW
        if mask & IN_CLOSE_NOWRITE:
            self.counts["listings" if mask & IN_ISDIR else "reads"] += 1
        elif not name.startswith(b"peer"):
            self.counts["writes"] += 1


class Peers:
    """The other nodes of the job, each with one rank."""

    def __init__(self, folder, nodes):
        self._folder = folder
        self._nodes = nodes
        self._rounds = 0
        self._due_at = 0.0

    def write_heartbeats_if_due(self):
        if time.monotonic() < self._due_at:
            return
        self._rounds += 1
        self._due_at = time.monotonic() + heartbeats.PERIOD_S
        for rank in range(1, self._nodes):
            name = f"peer{rank}"
            beat = heartbeats.Beat(heartbeats.FORMAT, name, NodeRanks(str(rank), self._nodes, True, True), self._rounds)
            (self._folder / f"{name}{heartbeats.SUFFIX}").write_bytes(msgspec.json.encode(beat))


def measure(nodes, window_s):
    """Return the accesses during `window_s` of training, and those during twice as long a stall."""
    with tempfile.TemporaryDirectory() as root:
        shared = Path(root, "runs", "job")
        shared.mkdir(parents=True)
        counter = AccessCounter(shared)
        peers = Peers(shared, nodes)

        def count_until(condition):
            counter.counts.clear()
            while not condition():
                assert node.poll() is None, "the job has ended"
                peers.write_heartbeats_if_due()
                counter.drain()
                time.sleep(0.002)
            return dict(counter.counts)

        def count_for(seconds):
            end = time.monotonic() + seconds
            return count_until(lambda: time.monotonic() >= end)

        options = ["--dir", shared.parent, "--run-id", "job", "--", sys.executable, "-c", JOB, str(nodes)]
        node = subprocess.Popen([sys.executable, "-m", "whyhang", "run", *options], cwd=root, stderr=subprocess.DEVNULL)
        try:
            count_until(Path(root, "training").exists)
            healthy = count_for(window_s)
            Path(root, "stall").touch()
            return healthy, count_for(2 * window_s)
        finally:
            node.terminate()
            node.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[2, 20, 200])
    parser.add_argument("--window", type=float, default=15, help="seconds")
    arguments = parser.parse_args()
    print(f"Accesses by one node in {arguments.window:.0f} s of training, and in twice as long a stall")
    print("nodes  state     writes  reads  listings")
    totals = []
    for nodes in arguments.nodes:
        healthy, stalled = measure(nodes, arguments.window)
        totals.append(sum(healthy.values()))
        for state, counts in (("training", healthy), ("stalled", stalled)):
            writes, reads, listings = (counts.get(kind, 0) for kind in ("writes", "reads", "listings"))
            print(f"{nodes:>5}  {state:<8}  {writes:>6}  {reads:>5}  {listings:>8}", flush=True)
    fewest = arguments.nodes[0]
    most = arguments.nodes[-1]
    print(f"Training on {most} nodes against {fewest}: {totals[-1] / totals[0]:.2f} times the load")


if __name__ == "__main__":
    main()
