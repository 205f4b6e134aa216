"""Rank 2 misses a round of an exchange through the store, so each rank waits for a key that nobody will set."""

import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    store = dist.distributed_c10d._get_default_store()
    if rank == 2 and HEALTHY:
        work()
    onset()
    turn = 1 if rank == 2 and not HEALTHY else 2
    store.set("layout/{}/{}".format(turn, rank), "rows")
    for member in range(3):
        store.get("layout/{}/{}".format(turn, member))  # <-
    train()


launch(main, 3)
