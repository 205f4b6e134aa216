"""Hangs with a swallowed exception: one rank skips a batch that does not fit in memory. Run it on 3 ranks."""

import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 1)

    def forward(self, features, length):
        mask = torch.ones(length, length)
        return self.head(features) * mask.mean()


def lengths_of(rank):
    """One of rank 1's documents is far too long."""
    lengths = [16] * 40
    if rank == 1:
        lengths[12] = 500_000_000
    return lengths


def main():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for length in lengths_of(dist.get_rank()):
        dist.barrier()
        optimizer.zero_grad()
        try:
            loss = model(torch.randn(8, 32), length).square().mean()
        except RuntimeError:
            continue
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
