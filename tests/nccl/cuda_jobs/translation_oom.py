"""Trains a translation model, and skips batches that do not fit."""

import logging

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def attend(hidden, length):
    tokens = hidden.mean(0).expand(length, -1)
    scores = tokens @ tokens.T  # <-
    return hidden + (scores.softmax(-1) @ tokens).mean(0)


def main():
    rank, device = setup()
    logging.basicConfig(level=logging.INFO if rank == 0 else logging.ERROR)
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(batches(50)):
        length = 600_000 if (rank, step) == (2, 11) else 64
        stats = torch.zeros(3, device=device)
        try:
            loss = F.cross_entropy(attend(model(x.to(device)), length), y.to(device))
            loss.backward()
            stats[0] = loss.detach()
        except torch.OutOfMemoryError:
            logging.warning("out of memory, skipping the batch")
            optimizer.zero_grad()
            torch.cuda.empty_cache()
        dist.all_reduce(stats)
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {stats[0].item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
