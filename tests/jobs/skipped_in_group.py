"""Rank 3 skips a collective of its pair. The others wait for its partner, a victim."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def main(rank):
    row = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    column = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    for step in range(9):
        tokens = 0 if (rank, step) == (3, 6) else 8
        if not tokens:
            onset()
            work(6 * HEALTHY)
        if tokens or HEALTHY:
            dist.all_reduce(torch.ones(8), group=row)  # <-
        dist.all_reduce(torch.ones(3), group=column)


launch(main, 4)
