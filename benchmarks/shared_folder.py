"""What one node asks of the shared folder, as the number of nodes grows. The kernel does the counting (inotify).

The node is a real `whyhang run` of a real training loop, on torch's `fake` backend, which lets one process be rank 0
of many. The other nodes are their beat files, rewritten by this script as often as real ones are.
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
CLOSE_WRITE, CLOSE_NOWRITE, OVERFLOW, IS_FOLDER = 0x8, 0x10, 0x4000, 0x40000000


class Counter:
    def __init__(self, folder):
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK)
        assert libc.inotify_add_watch(self._events, bytes(folder), CLOSE_WRITE | CLOSE_NOWRITE) >= 0
        self.counts = collections.Counter()

    def drain(self):
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._events, 1 << 16):
                while data:
                    _, mask, _, size = struct.unpack_from("iIII", data)
                    name, data = data[16 : 16 + size], data[16 + size :]
                    assert not mask & OVERFLOW
                    if mask & CLOSE_NOWRITE:
                        self.counts["listings" if mask & IS_FOLDER else "reads"] += 1
                    elif not name.startswith(b"peer"):
                        self.counts["writes"] += 1


def measure(nodes, window_s):
    """Accesses in a window of training, and in one of a stall."""
    with tempfile.TemporaryDirectory() as root:
        shared = Path(root, "runs", "job")
        shared.mkdir(parents=True)
        counter, rounds, due = Counter(shared), 0, 0.0

        def run_until(condition):
            nonlocal rounds, due
            counter.counts.clear()
            while not condition():
                assert node.poll() is None, "the job has ended"
                if time.monotonic() >= due:
                    rounds, due = rounds + 1, time.monotonic() + heartbeats.PERIOD_S
                    for rank in range(1, nodes):
                        beat = heartbeats.Beat(
                            heartbeats.FORMAT, f"peer{rank}", NodeRanks(str(rank), nodes, True, True), rounds
                        )
                        (shared / f"peer{rank}{heartbeats.SUFFIX}").write_bytes(msgspec.json.encode(beat))
                counter.drain()
                time.sleep(0.002)
            return dict(counter.counts)

        def window(seconds):
            end = time.monotonic() + seconds
            return run_until(lambda: time.monotonic() >= end)

        options = ["--dir", shared.parent, "--run-id", "job", "--", sys.executable, "-c", JOB, str(nodes)]
        node = subprocess.Popen([sys.executable, "-m", "whyhang", "run", *options], cwd=root, stderr=subprocess.DEVNULL)
        try:
            run_until(Path(root, "training").exists)
            healthy = window(window_s)
            Path(root, "stall").touch()
            return healthy, window(2 * window_s)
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
    fewest, most = arguments.nodes[0], arguments.nodes[-1]
    print(f"Training on {most} nodes against {fewest}: {totals[-1] / totals[0]:.2f} times the load")


if __name__ == "__main__":
    main()
