"""A job that runs, but at a third of its speed: rank 1's shard is on slow storage."""

import time

import torch
import torch.distributed as dist


class Shard(torch.utils.data.Dataset):
    def __len__(self):
        return 1200

    def __getitem__(self, index):
        time.sleep(0.02 if RANK == 1 else 0.001)  # Stands for reading an image.
        return torch.randn(16)


dist.init_process_group("gloo")
RANK = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(Shard(), batch_size=4, num_workers=1):
    time.sleep(0.02)  # Stands for the device's share of a step.
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
