"""Rank 3's shard has fewer batches, so it leaves the loop first."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def main(rank):
    samples = 24 if rank == 3 and not HEALTHY else 32
    loader = torch.utils.data.DataLoader(torch.ones(samples, 4), batch_size=4)
    for batch in loader:  # <-
        dist.all_reduce(batch)
    onset()
    if HEALTHY and rank == 3:
        work()
    dist.all_gather_object([None] * 4, {"rank": rank})


launch(main, 4)
