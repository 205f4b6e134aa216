"""Rank 1 decides by itself to stop early."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def main(rank):
    for epoch in range(8):  # <-
        dist.all_reduce(torch.ones(16))
        if epoch == 4 and (rank == 1 or HEALTHY):  # <-
            break
    onset()
    if HEALTHY and rank == 1:
        work()


launch(main, 3)
