"""Rank 1 catches a failed allocation, and goes on to its next step without the others."""

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, work


class Model(torch.nn.Linear):
    def forward(self, batch, size):
        torch.empty(size, dtype=torch.uint8)  # <-
        return super().forward(batch)


def main(rank):
    model = Model(4, 4)
    for step in range(8):
        dist.broadcast(model.bias.data, 0)
        try:
            loss = model(torch.ones(4), 1 << 60 if step == 5 and (rank == 1 or HEALTHY) else 1).sum()
        except RuntimeError:
            onset()
            work(6 * (HEALTHY and rank == 1))
            continue
        dist.all_reduce(loss.detach())


launch(main, 3)
