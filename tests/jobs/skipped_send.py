"""The second stage of a pipeline drops its last batch."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


def main(rank):
    for step in range(6):
        batch = torch.ones(4)
        if rank > 0:
            dist.irecv(batch, rank - 1).wait()  # <-
        if (rank, step) == (1, 5):
            onset()
            work(6 * HEALTHY)
        if rank < 3 and (HEALTHY or (rank, step) != (1, 5)):
            dist.isend(batch, rank + 1).wait()


launch(main, 4)
