"""Rank 0 evaluates on its GPU for 10 s, while the others wait at a barrier."""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


@torch.no_grad()
def evaluate(model, device, seconds=10):
    x, total, deadline = torch.randn(8, 32, device=device), 0.0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        total += model(x).mean().item()
    return total


def main():
    rank, device = setup(eager=True)
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(20)):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {loss.item():.3f}")
        if step == 10:
            if rank == 0:
                evaluate(model.module, device)
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
