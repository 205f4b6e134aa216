"""Rank 1 backs off for a day."""

import time

from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    if rank == 1:
        onset()
        work() if HEALTHY else time.sleep(86400)  # <-
    train()


launch(main, 2)
