"""Passes blocks of keys between two ranks."""

import torch
import torch.distributed as dist
from common import log, setup


def exchange(block, rank, overlap):
    received = torch.empty_like(block)
    if rank == 0 or overlap:
        dist.send(block, 1 - rank)  # <-
        dist.recv(received, 1 - rank)
    else:
        dist.recv(received, 1 - rank)
        dist.send(block, 1 - rank)
    return received


def main():
    rank, device = setup()
    keys = torch.randn(4096, 2048, device=device)
    for step in range(20):
        keys = exchange(keys, rank, overlap=step >= 6)
        log(f"step {step} mean {keys.mean().item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
