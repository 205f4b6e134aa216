"""Trains on gloo. On step 5 the last rank does what the first argument says."""

import datetime
import glob
import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.1)  # <- sleeps


def start_together():
    """Importing torch takes the ranks different times, and waiting in the rendezvous would use up a short patience."""
    meeting = f"imported-{os.environ['MASTER_PORT']}"
    open(f"{meeting}-{os.environ['RANK']}", "w").close()
    while len(glob.glob(f"{meeting}-*")) < int(os.environ["WORLD_SIZE"]):
        sum(range(100_000))


def train(fault, timeout_s=600):
    start_together()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=float(timeout_s))
    dist.init_process_group("gloo", os.environ.get("MEET_AT"), timeout, size, rank)
    alone = dist.new_group([dist.get_world_size() - 1])
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100_000 if fault == "endless" else 10):
        now = fault if step == 5 and dist.get_rank() == dist.get_world_size() - 1 else None
        if now == "sleeps":
            wait_for("go")
        if now == "raises unheard" and os.fork() == 0:  # The sockets stay open, so the others wait, as on NCCL.
            signal.pause()
        if now in ("raises", "raises unheard"):
            raise ValueError("a bad sample")  # <- raises
        while now == "evaluates" and not os.path.exists("go"):
            dist.barrier(alone)
            time.sleep(0.1)
        while now == "computes" and not os.path.exists("go"):
            sum(range(100_000))
        loss = model(torch.ones(4)).sum()
        if now != "skips":
            dist.all_reduce(loss.detach().clone())  # <- skips
        loss.backward()
        dist.barrier()
        optimizer.step()
        print(f"step {step} done\n", end="", flush=True)
        time.sleep(0.1 if fault == "endless" else 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*sys.argv[1:])
