"""Rank 2 waits for an event that nobody sets, while a thread of its own sends heartbeats."""

import os
import threading
import time

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def beat(group):
    while True:
        dist.all_reduce(torch.ones(1), group=group)
        time.sleep(0.2)


def main(rank):
    threading.Thread(target=beat, args=(dist.new_group(),), daemon=True).start()
    train()
    ready = threading.Event()
    if rank == 2:
        if HEALTHY:
            threading.Thread(target=lambda: (work(), ready.set())).start()
        onset()
        ready.wait()  # <-
    train()
    dist.barrier()
    time.sleep(0.5)
    os._exit(0)


launch(main, 3)
