"""Rank 3 takes its row and its column in the other order."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def main(rank):
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    everyone = dist.new_group([0, 1, 2, 3])
    for step in range(6):
        order = [rows[rank // 2], everyone]
        if (rank, step) == (3, 4):
            onset()
            work() if HEALTHY else order.reverse()
        for group in order:
            dist.all_reduce(torch.ones(4), group=group)  # <-


launch(main, 4)
