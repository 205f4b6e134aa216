"""One rank skips two all_reduces of one float. The next two are of one float too, so they pair in silence."""

import torch
import torch.distributed as dist
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def detection_loss(scores, positives):
    if positives:
        dist.all_reduce(scores.new_ones(()))  # <-
        dist.all_reduce(scores.detach().sum())
    return scores.sum()


def main():
    rank, device = setup()
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, _) in enumerate(batches(20)):
        loss = detection_loss(model(x.to(device)), positives=0 if (rank, step) == (1, 9) else 3)
        for logged in (loss.detach().clone(), loss.detach() / 2):
            dist.all_reduce(logged)
        loss.backward()
        optimizer.step()
        log(f"step {step} loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
