"""Rank 1 queues 10 s of matrix products, and every host then waits for its GPU."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def inverse_root(device, size=32768, iterations=7):
    matrix = torch.empty(size, size, device=device)
    product = torch.empty_like(matrix)
    for _ in range(iterations):
        torch.mm(matrix, matrix, out=product)
        matrix, product = product, matrix
    return matrix[0, :64].clone()


def main():
    rank, device = setup(eager=True)
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(20)):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {loss.item():.3f}")
        if step == 10:
            root = inverse_root(device) if rank == 1 else torch.empty(64, device=device)
            dist.broadcast(root, 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
