"""An ordinary DDP run."""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def main():
    rank, device = setup()
    settings = [{"lr": 0.001}, "run-1"] if rank == 0 else [None, None]
    dist.broadcast_object_list(settings)
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters(), **settings[0])
    for step, (x, y) in enumerate(batches(40)):
        time.sleep(0.05)  # Decodes the images.
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            log(f"step {step} loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
