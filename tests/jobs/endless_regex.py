"""Rank 1 holds the GIL in a pattern that backtracks without end."""

import re

from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    if rank == 1:
        onset()
        work() if HEALTHY else re.match(r"(a+)+$", "a" * 64 + "b")  # <-
    train()


launch(main, 2)
