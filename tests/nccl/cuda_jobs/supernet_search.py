"""Trains a supernet, one sampled path a step, with a layer-wise optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup


class Lars(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.grad.norm().item() > 1:
                    weight.grad.mul_(0.1)
        super().step()


def average_gradients(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat, dist.ReduceOp.AVG)  # <-
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


def main():
    rank, device = setup()
    paths = torch.nn.ModuleList([mlp(64), mlp(256)]).to(device)
    optimizer = Lars(paths.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches(50)):
        choice = int(step * rank >= 14)
        F.cross_entropy(paths[choice](x.to(device)), y.to(device)).backward()
        average_gradients(paths)
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
