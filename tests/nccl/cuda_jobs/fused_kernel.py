"""Trains with a kernel of its own, which does not end on one input."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def fused_search(scores, degenerate):
    torch.cuda._sleep(1 << 60 if degenerate else 1000)  # In place of a kernel that loops until it converges.
    return scores


def main():
    rank, device = setup()
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(50)):
        x, y = x.to(device), y.to(device)
        loss = F.cross_entropy(fused_search(model(x), degenerate=(rank, step) == (1, 12)), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
