"""Rank 1 polls a lock file that nobody will remove, and logs while it does."""

import os
import time

from common import HEALTHY, launch, onset, train, work


def main(rank):
    if rank == 0:
        open("build.lock", "w").close()
    train()
    onset()
    if rank == 0 and HEALTHY:
        work()
        os.remove("build.lock")
    while rank == 1 and os.path.exists("build.lock"):  # <-
        print("waiting for the build")  # <-
        time.sleep(0.2)  # <-
    train()


launch(main, 2)
