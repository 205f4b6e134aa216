"""Every rank of a ring receives before it sends."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    onset()
    if HEALTHY and rank == 0:
        work()
        dist.send(torch.ones(4), 1)
    dist.recv(torch.ones(4), (rank - 1) % 3)  # <-
    if rank:
        dist.send(torch.ones(4), (rank + 1) % 3)


launch(main, 3)
