"""A loader worker of rank 1 inherits a lock that is held."""

import threading

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work

cache = threading.Lock()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with cache:  # <-
            work(6 * (HEALTHY and index == 2))
            return torch.ones(2)


def main(rank):
    train()
    if rank == 1 and not HEALTHY:
        cache.acquire()
    batches = iter(torch.utils.data.DataLoader(Samples(), num_workers=1))
    if cache.locked():
        cache.release()
        onset()
    for batch in batches:
        dist.all_reduce(batch)


launch(main, 2)
