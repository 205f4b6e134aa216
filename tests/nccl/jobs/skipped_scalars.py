"""One rank skips two all_reduces of one float. The next two are of one float too, so they pair in silence."""

import torch
import torch.distributed as dist
from queued_backend import fault_strikes, launch


def detection_loss(scores, positives):
    if positives:
        dist.all_reduce(torch.tensor(float(positives)))  # <- wrong
        dist.all_reduce(scores.detach().sum())
    return scores.sum()


def main(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        loss = detection_loss(model(torch.ones(4, 8)), positives=0 if fault_strikes((rank, step) == (1, 9)) else 3)
        for logged in (loss.detach().clone(), loss.detach() / 2):
            dist.all_reduce(logged)
        loss.backward()
        optimizer.step()
        loss.item()  # <- stuck


launch(main, 3)
