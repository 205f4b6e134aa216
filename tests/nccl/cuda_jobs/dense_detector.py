"""Trains a detector whose loss is normalised by the number of positives on all ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def detection_loss(scores, labels, has_positives):
    loss = F.cross_entropy(scores, labels, reduction="sum")
    if has_positives:
        positives = (labels > 0).sum().float()
        dist.all_reduce(positives)  # <-
        loss = loss / positives.clamp(min=1)
    return loss


def main():
    rank, device = setup()
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = batches(50)
    if rank == 1:
        loader.dataset.tensors[1][96:104] = 0
    for step, (x, y) in enumerate(loader):
        loss = detection_loss(model(x.to(device)), y.to(device), bool(y.any()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
