"""A send and its receive have different tags: everyone is there, and nothing moves."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    onset()
    if rank == 0:
        work(6 * HEALTHY)
        dist.send(torch.ones(4), 1, tag=7)  # <-
    else:
        dist.recv(torch.ones(4), 0, tag=7 if HEALTHY else 8)  # <-


launch(main, 2)
