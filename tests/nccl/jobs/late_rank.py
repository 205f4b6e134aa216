"""At step 5 rank 1 computes for a while, or blocks for ever, and the others spin as they wait for it."""

import signal
import sys
import time

import torch
from queued_backend import launch


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        if (rank, step) == (1, 5):
            if sys.argv[1] == "blocks":
                signal.pause()  # stuck
            end = time.monotonic() + float(sys.argv[1])
            while time.monotonic() < end:
                torch.ones(200, 200) @ torch.ones(200, 200)
        loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        optimizer.step()
        loss.item()


launch(main, 2)
