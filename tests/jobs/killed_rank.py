"""Rank 2 is killed, and a child that it forked keeps its connections open."""

import os
import signal

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    if rank == 2 and HEALTHY:
        work()
    elif rank == 2:
        if os.fork() == 0:
            signal.pause()
        onset()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_gather([torch.zeros(1) for _ in range(3)], torch.ones(1))  # <-


launch(main, 3)
