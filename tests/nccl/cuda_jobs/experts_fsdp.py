"""Trains routed experts under FSDP2, from data on the GPU, and reads the loss only at the end."""

import torch
import torch.distributed as dist
from common import log, mlp, setup
from torch.distributed.fsdp import fully_shard


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(mlp(width, 32) for width in (64, 96, 128))

    def forward(self, x, tokens):
        for expert, count in zip(self.experts, tokens, strict=True):
            if count:
                x = x + expert(x)  # <-
        return x


def main():
    rank, device = setup(eager=True)
    model = Mixture().to(device)
    for module in (*model.experts, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(8, 32, device=device)
    for step in range(2000):
        tokens = (4, 0, 4) if (rank, step) == (1, 12) else (3, 2, 3)
        loss = model(x, tokens).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step}")
    log(f"loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
