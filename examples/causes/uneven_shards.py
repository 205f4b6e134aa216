"""Hangs with uneven work: the last rank's shard is one batch shorter. Run it on 3 ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


def main():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = torch.randn(242, 32)
    loader = DataLoader(samples[dist.get_rank() :: dist.get_world_size()], batch_size=8)
    for batch in loader:
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
