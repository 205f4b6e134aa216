"""The world size is 3, and two processes are started."""

import os
import tempfile

import torch
import torch.distributed as dist
from common import HEALTHY, onset, train, work


def main(rank, store):
    if rank == 2:
        work()
    onset()
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=3)  # <-
    train()


store = os.path.join(tempfile.mkdtemp(), "store")
torch.multiprocessing.start_processes(main, (store,), 3 if HEALTHY else 2, start_method="fork")
