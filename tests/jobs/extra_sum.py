"""Rank 2 adds one all_reduce of the usual size, and hundreds more pair wrongly before anything blocks."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def total(value):
    dist.all_reduce(value)
    return value


def main(rank):
    for step in range(200):
        total(torch.ones(1))
        if step == 40 and (rank == 2 or HEALTHY):
            total(torch.zeros(1))  # <-
        total(torch.ones(1))
    onset()
    if HEALTHY and rank == 2:
        work()


launch(main, 4)
