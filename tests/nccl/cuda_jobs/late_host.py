"""Rank 1's host logs for 60 ms in each step. With the argument `hidden`, its GPU has work for that long."""

import os
import sys
import time

import torch
import torch.distributed as dist
from common import mlp, setup
from torch.nn.parallel import DistributedDataParallel

IS_HIDDEN = "hidden" in sys.argv
CYCLES_PER_S = 1.98e9
HIDDEN_FOR_S = 16


def log(rank):
    time.sleep(0.06 * (rank == 1))  # <-


def main():
    rank, device = setup()
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.ones(8, 32, device=device)
    began = time.monotonic()
    is_over = False
    while not is_over:
        if not IS_HIDDEN:
            log(rank)
        torch.cuda._sleep(int(CYCLES_PER_S * (0.1 if IS_HIDDEN else 0.02)))
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        if IS_HIDDEN:
            log(rank)
        loss.item()
        has_run_enough = IS_HIDDEN and time.monotonic() - began > HIDDEN_FOR_S
        flag = torch.tensor([os.path.exists("stop") or has_run_enough]).to(device)
        dist.broadcast(flag, 0)
        is_over = flag.item()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
