"""Ranks gather tensors of unequal sizes, which is legal. Rank 2 comes late, as it first computes for 10 s."""

import time

import torch
import torch.distributed as dist
from common import setup


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        torch.ones(200, 200) @ torch.ones(200, 200)


def main():
    rank, device = setup()
    parts = [torch.ones(size, device=device) for size in (2, 3, 4)]
    for step in range(6):
        if (rank, step) == (2, 4):
            compute(10)
        dist.all_gather(parts, parts[rank].clone())
        parts[0].tolist()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
