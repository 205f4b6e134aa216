"""Of two ranks, the first skips one same-sized all_reduce. Only its own earlier pattern tells which is wrong."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def main(rank):
    loss, count = torch.zeros(1), torch.zeros(1)
    for step in range(150):
        dist.all_reduce(loss)
        is_empty = (rank, step) == (0, 30) and not HEALTHY
        if is_empty:  # <-
            continue
        dist.all_reduce(count)  # <-
    onset()
    if HEALTHY and rank == 0:
        work()
    dist.broadcast(torch.zeros(8), 1)


launch(main, 2)
