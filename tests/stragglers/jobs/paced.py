"""paced.py NAME RANKS [SECONDS] [DELAY_S]: a job that some ranks slow down, or that only looks so.

It ends after that long, or once the file `stop` is there. Each late rank prints the share of time that it lost.
With RANK set, it is that rank alone. An arrow and a name mark the line at which the time goes.
"""

import gc
import os
import queue
import random
import sys
import tempfile
import threading
import time

import torch
import torch._dynamo  # DDP imports this; once, before forking, is enough.
import torch.distributed as dist

NAME, RANKS = sys.argv[1], int(sys.argv[2])
SECONDS, DELAY_S = (float(sys.argv[n]) if len(sys.argv) > n else usual for n, usual in ((3, 170), (4, 0.05)))
STORE = "env://" if "RANK" in os.environ else f"file://{tempfile.mkdtemp()}/store"
lost = []
collect_unseen = gc.collect  # As with a collection that starts by itself, the line does not say so.


def dawdle(seconds):
    began = time.monotonic()
    time.sleep(seconds)  # <- plain, tenth, growing, two, chain
    lost.append(time.monotonic() - began)


def grind(seconds):
    began = time.monotonic()
    while time.monotonic() < began + seconds: sum(range(5000))  # <- computing  # fmt: skip  # noqa: E701
    lost.append(time.monotonic() - began)


class Shard(torch.utils.data.Dataset):
    def __init__(self, latency):
        self.latency = latency

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.latency)  # <- loader
        return index


def prefetch(ready, latency):
    while True:
        time.sleep(latency)  # <- thread
        ready.put(0)


def monitor():
    while True:
        time.sleep(1)


def delay_of(rank, step, elapsed, dice):
    return DELAY_S * {
        "plain": rank == 1,
        "tenth": 10 * (rank == 1 and step % 10 == 9),
        "growing": (rank == 1) * min(elapsed / 15, 2),
        "two": rank in (1, 2),
        "chain": rank == 3,
        "by_chance": 2 * dice.random(),
        "in_turn": rank == int(elapsed / 2.5) % RANKS,
        "all_slow": 1,
        "slow_start": rank == 1 and elapsed < 7,
        "lone_evaluation": 120 * (rank == 0 and step == 150),
    }.get(NAME, 0)  # fmt: skip


def main(rank):
    dist.init_process_group("gloo", STORE, rank=rank, world_size=RANKS)
    pair = replicas = None
    if NAME == "chain":
        pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4), process_group=replicas)
    optimizer, dice, latency = torch.optim.SGD(model.parameters(), lr=0.01), random.Random(rank), 4 * DELAY_S
    batches, ready = range(10**6), queue.Queue(2)
    if NAME == "loader":
        batches = torch.utils.data.DataLoader(Shard(latency if rank == 1 else 0), num_workers=1)
    if NAME == "equal_loaders":  # Rank 1 is always last, and no faster loader of its own would help.
        time.sleep(0.7 * latency * (rank == 1))
        batches = torch.utils.data.DataLoader(Shard(latency), num_workers=1)
    if NAME == "thread":
        threading.Thread(target=monitor, daemon=True).start()
        threading.Thread(target=prefetch, args=(ready, latency if rank == 1 else 0), daemon=True).start()
    kept = [[n] for n in range(600_000 * (NAME == "garbage" and rank == 1))]
    began = time.monotonic()
    for step, _ in enumerate(batches):
        if seconds := delay_of(rank, step, time.monotonic() - began, dice):
            dawdle(seconds)
        if NAME == "computing" and rank == 1:
            grind(DELAY_S)
        if NAME == "thread":
            ready.get()
        if NAME == "garbage":
            collect_unseen(len(kept) and 2)  # <- garbage
        if pair:
            dist.all_reduce(torch.ones(8), group=pair)
        time.sleep(0.02)  # Stands for the device's share of a step.
        optimizer.zero_grad()
        model(torch.ones(8, 16)).sum().backward()
        optimizer.step()
        if step % 10 == 9:
            over = torch.tensor([float(os.path.exists("stop") or time.monotonic() - began > SECONDS)])
            dist.all_reduce(over)
            print("training\n" * (step == 19), end="", flush=True)
            if over.item():
                break
    print(f"rank {rank} lost {sum(lost) / (time.monotonic() - began):.3f}\n", end="", flush=True)


gc.freeze()
if "RANK" in os.environ:
    main(int(os.environ["RANK"]))
else:
    torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
