"""Rank 1's host logs for 60 ms in each step. With HIDDEN, its device has work for that long, so nothing is lost."""

import os
import time

import torch
import torch.distributed as dist
from queued_backend import launch

HIDDEN = "HIDDEN" in os.environ


def log(rank):
    time.sleep(0.06 * (rank == 1))  # <-


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.01), time.monotonic()
    while True:
        if not HIDDEN:
            log(rank)
        device_done_at = time.monotonic() + (0.08 if HIDDEN else 0.02)
        loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        optimizer.step()
        if HIDDEN:
            log(rank)
        time.sleep(max(device_done_at - time.monotonic(), 0)), loss.item()
        over = torch.tensor([os.path.exists("stop") or (HIDDEN and time.monotonic() - began > 16)])
        dist.broadcast(over, 0)
        if over.item():
            return


launch(main, 2)
