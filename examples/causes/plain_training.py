"""A sound job. It hangs if one of its ranks is suspended, as by `kill -STOP PID`. Run it on 3 ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn


def main():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100_000):
        loss = model(torch.randn(8, 32)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 100:
            print(f"rank {dist.get_rank()} is process {os.getpid()}.", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
