"""A job that hangs: on step 13, one rank has no rare sample and skips a collective. `make demo` runs it."""

import torch
import torch.distributed as dist
from torch import nn


def class_weight(labels):
    counts = [torch.zeros(1) for _ in range(dist.get_world_size())]
    dist.all_gather(counts, labels.sum().view(1))
    return len(counts) * len(labels) / sum(counts).item()


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100):
        labels = (torch.arange(8) < (0 if (step, rank) == (13, 1) else 2)).float()
        loss = (model(torch.randn(8, 32)).squeeze() - labels).square().mean()
        if labels.any():
            loss = loss * class_weight(labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 4 == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
