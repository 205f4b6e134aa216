"""Rank 0 takes a file lock into a barrier, which the others need the lock to reach."""

import fcntl

import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    with open("cache.lock", "w") as lock:
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        train()
        onset()
        if rank:
            fcntl.flock(lock, fcntl.LOCK_SH)  # <-
        elif HEALTHY:
            work()
            fcntl.flock(lock, fcntl.LOCK_UN)
        dist.barrier()  # <-


launch(main, 3)
