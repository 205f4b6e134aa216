"""Trains with DDP. After each epoch rank 0 evaluates, spread over all the GPUs."""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


@torch.no_grad()
def eval_epoch(model):
    time.sleep(1)  # Loads the gallery.
    devices = list(range(dist.get_world_size()))
    replicas = torch.nn.parallel.replicate(model, devices, detach=True)
    scores = [replica(torch.randn(8, 32).to(index)) for index, replica in zip(devices, replicas, strict=True)]  # <-
    return sum(score.mean().item() for score in scores)


def main():
    rank, device = setup()
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        for step, (x, y) in enumerate(batches(10)):
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log(f"epoch {epoch} step {step} loss {loss.item():.3f}")
        if rank == 0:
            log(f"recall {eval_epoch(model.module):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
