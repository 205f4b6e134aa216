"""Trains under FSDP2, and saves whole weights from rank 0."""

import io

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.distributed.fsdp import fully_shard


def save_checkpoint(model):
    weights = {name: weight.full_tensor().cpu() for name, weight in model.state_dict().items()}
    torch.save(weights, io.BytesIO())


def main():
    rank, device = setup(eager=True)
    model = fully_shard(mlp(96, 12).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (x, y) in enumerate(batches(50), 1):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {loss.item():.3f}")
        if rank == 0 and step % 10 == 0:
            save_checkpoint(model)  # <-
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
