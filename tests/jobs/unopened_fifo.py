"""Rank 1 opens a named pipe that nobody opens for writing."""

import os

from common import HEALTHY, launch, onset, train, work


def main(rank):
    if rank == 0:
        os.mkfifo("samples")
    train()
    onset()
    if rank == 0 and HEALTHY:
        work()
        open("samples", "w").close()
    if rank == 1:
        open("samples").close()  # <-
    train()


launch(main, 2)
