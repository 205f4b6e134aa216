"""Reduces dense and expert gradients in groups of their own."""

import torch
import torch.distributed as dist
from common import TIMEOUT, log, setup


def main():
    rank, device = setup(eager=True)
    dense_group = dist.new_group(timeout=TIMEOUT, group_desc="dense")
    expert_group = dist.new_group(timeout=TIMEOUT, group_desc="experts")
    dense, experts = torch.ones(4096, device=device), torch.ones(1024, device=device)
    for step in range(50):
        experts_ready_first = (rank, step) == (2, 14)
        if experts_ready_first:
            dist.all_reduce(experts, dist.ReduceOp.AVG, expert_group)  # <-
        dist.all_reduce(dense, dist.ReduceOp.AVG, dense_group)
        if not experts_ready_first:
            dist.all_reduce(experts, dist.ReduceOp.AVG, expert_group)
        log(f"step {step} norm {dense.norm().item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
