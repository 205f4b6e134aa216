"""Each rank reduces only the gradients that exist, and at step 7 one samples a smaller network."""

import torch
import torch.distributed as dist
from queued_backend import fault_strikes, launch


class CheckedSGD(torch.optim.SGD):
    def step(self, gradients):
        if gradients.isfinite().all().item():  # <- stuck
            super().step()


def main(rank):
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    optimizer = CheckedSGD(layers.parameters(), lr=0.01)
    for step in range(20):
        optimizer.zero_grad()
        depth = 2 if fault_strikes((rank, step) == (1, 7)) else 3
        layers[:depth](torch.ones(4, 8)).sum().backward()
        gradients = torch.cat([p.grad.flatten() for p in layers.parameters() if p.grad is not None])
        dist.all_reduce(gradients)  # <- wrong
        optimizer.step(gradients)


launch(main, 3)
