"""Rank 2 does not call new_group, since it is not in the group."""

import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    onset()
    if rank != 2 or HEALTHY:
        dist.new_group([0, 1])
    if HEALTHY and rank == 2:
        work()
    dist.new_group([0, 1, 2])  # <-


launch(main, 3)
