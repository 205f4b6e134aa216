"""Hangs in a cycle: every rank of a ring receives before it sends. Run it on 3 ranks."""

import torch
import torch.distributed as dist


def pass_along(block):
    rank = dist.get_rank()
    size = dist.get_world_size()
    received = torch.empty_like(block)
    dist.recv(received, src=(rank - 1) % size)
    dist.send(block, dst=(rank + 1) % size)
    return received


def main():
    dist.init_process_group("gloo")
    keys = torch.randn(8, 32)
    for _ in range(dist.get_world_size()):
        keys = pass_along(keys)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
