"""Rank 1 asks a question on a stdin that nobody writes to."""

import os
import sys
import threading

from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    if rank == 1:
        source, sink = os.pipe()
        sys.stdin = os.fdopen(source)
        if HEALTHY:
            threading.Thread(target=lambda: (work(), os.write(sink, b"y\n"))).start()
        onset()
        input("Overwrite the checkpoint? ")  # <-
    train()


launch(main, 2)
