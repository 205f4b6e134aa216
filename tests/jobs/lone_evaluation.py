"""Rank 0 alone evaluates through DDP, whose forward broadcasts buffers."""

import torch
from common import HEALTHY, launch, onset, work


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    )
    for _ in range(5):
        model(torch.randn(8, 4)).sum().backward()
    onset()
    if rank == 0:
        with torch.no_grad():
            (model.module if HEALTHY else model)(torch.randn(8, 4))  # <-
        work()


launch(main, 2)
