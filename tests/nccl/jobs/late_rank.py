"""At step 5 rank 1 blocks for ever, and rank 0 spins as it waits for it."""

import threading

import torch
from queued_backend import fault_strikes, launch


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        if fault_strikes((rank, step) == (1, 5)):
            threading.Event().wait()  # <- stuck
        loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        optimizer.step()
        loss.item()


launch(main, 2)
