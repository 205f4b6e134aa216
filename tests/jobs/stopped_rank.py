"""Rank 0 is suspended."""

import os
import signal

import torch
import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    if rank == 0 and HEALTHY:
        work()
    elif rank == 0:
        onset()
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.broadcast(torch.ones(2), 0)  # <-


launch(main, 4)
