"""even.py SEED [SECONDS]: a job in which no rank is to blame, however its steps go."""

import gc
import random
import sys
import tempfile
import time

import torch
import torch._dynamo  # DDP imports this; once, before forking, is enough.
import torch.distributed as dist

SEED, SECONDS = int(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 20
plan = random.Random(SEED)
RANKS, STEP_S, SPREAD = plan.choice([2, 3, 4]), plan.choice([0.01, 0.03, 0.1]), plan.choice([0, 0.5, 1])
WORK, MEETING = plan.choice(["sleep", "python", "matmul", "loader"]), plan.choice(["ddp", "all_reduce", "ring"])
EXTRAS = plan.sample(["checkpoint", "logging", "garbage", "spikes"], plan.randrange(3))
STORE = f"file://{tempfile.mkdtemp()}/store"


def work(seconds):
    if WORK == "python":
        for _ in range(int(seconds * 10_000)):
            sum(range(5000))
    elif WORK == "matmul":
        for _ in range(int(seconds * 4000)):
            torch.ones(200, 200) @ torch.ones(200, 200)
    else:
        time.sleep(seconds)


class Lengths(torch.utils.data.IterableDataset):
    def __init__(self, rank):
        self.dice = random.Random(f"{SEED} {rank}")

    def __iter__(self):
        while True:
            work(STEP_S * self.dice.uniform(1 - SPREAD, 1 + SPREAD))
            yield self.dice.random()


def main(rank):
    dist.init_process_group("gloo", STORE, rank=rank, world_size=RANKS)
    model = torch.nn.Linear(16, 4)
    model = torch.nn.parallel.DistributedDataParallel(model) if MEETING == "ddp" else model
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.01), time.monotonic()
    for step, luck in enumerate(torch.utils.data.DataLoader(Lengths(rank), num_workers=int(WORK == "loader"))):
        if "spikes" in EXTRAS and luck < 0.02:
            time.sleep(8 * STEP_S)
        model(torch.ones(8, 16)).sum().backward()
        if MEETING == "all_reduce":
            dist.all_reduce(torch.ones(8))
        elif MEETING == "ring":
            sending = dist.isend(torch.ones(8), (rank + 1) % RANKS)
            dist.recv(torch.ones(8), (rank - 1) % RANKS)
            sending.wait()
        optimizer.step()
        if "logging" in EXTRAS and rank == 0:
            time.sleep(STEP_S / 30)
        if "garbage" in EXTRAS:
            gc.collect()
        if step % 10 == 9:
            time.sleep(5 * STEP_S * ("checkpoint" in EXTRAS))
            over = torch.tensor([float(time.monotonic() - began > SECONDS)])
            dist.all_reduce(over)
            if over.item():
                break


gc.freeze()
torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
