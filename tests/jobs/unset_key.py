"""Rank 1 waits for a key of the store that rank 0 never sets."""

import torch.distributed as dist
from common import HEALTHY, launch, onset, train, work


def main(rank):
    train()
    meeting = dist.distributed_c10d._get_default_store()
    onset()
    if rank == 0 and HEALTHY:
        work()
        meeting.set("vocabulary", "ready")
    if rank == 1:
        meeting.get("vocabulary")  # <-
    train()


launch(main, 2)
