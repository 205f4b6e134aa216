"""Rank 0 evaluates on both GPUs, while rank 1 already waits on one of them in the next epoch's all_reduce."""

import torch
from queued_backend import fault_strikes, launch


def evaluate(model):
    torch.nn.parallel.replicate(model, [0, 1], detach=True)  # <- stuck


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        for _ in range(5):
            loss = model(torch.ones(4, 8)).sum()
            loss.backward()
            optimizer.step()
            loss.item()
        if fault_strikes(rank == 0):
            evaluate(model.module)


launch(main, 2)
