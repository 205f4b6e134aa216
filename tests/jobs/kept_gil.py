"""A thread of rank 1 waits in a native call that keeps the GIL."""

import ctypes
import threading
import time

from common import HEALTHY, launch, onset, train, work


def decode():
    time.sleep(0.2)
    work() if HEALTHY else ctypes.PyDLL(None).sleep(86400)  # <-


def main(rank):
    train()
    if rank == 1:
        onset()
        decoder = threading.Thread(target=decode)
        decoder.start()
        while decoder.is_alive():
            time.sleep(0.01)
    train()


launch(main, 2)
