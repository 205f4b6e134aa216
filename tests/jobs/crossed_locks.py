"""Two threads of rank 1 take two reentrant locks in opposite orders."""

import threading

from common import HEALTHY, launch, onset, train, work


class Store:
    def __init__(self):
        self.index, self.blobs = threading.RLock(), threading.RLock()
        self.both_in = threading.Barrier(1 if HEALTHY else 2)

    def compact(self):
        with self.blobs:
            self.both_in.wait()
            with self.index:  # <-
                work()

    def save(self):
        with self.index:
            self.both_in.wait()
            with self.blobs:  # <-
                pass


def main(rank):
    train()
    if rank == 1:
        store = Store()
        compactor = threading.Thread(target=store.compact, daemon=True)
        compactor.start()
        onset()
        if HEALTHY:
            compactor.join()
        store.save()
    train()


launch(main, 2)
