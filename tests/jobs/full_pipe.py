"""Rank 0 waits for a child that waits for rank 0 to read its stderr."""

import subprocess

from common import HEALTHY, launch, onset, train, trickle


def main(rank):
    train()
    if rank == 0:
        onset()
        child = subprocess.Popen(["sh", "-c", "head -c 1000000 /dev/zero >&2"], stderr=subprocess.PIPE)
        if HEALTHY:
            trickle(lambda data: child.stderr.read(len(data)))
            child.stderr.read()
        child.wait()  # <-
    train()


launch(main, 2)
