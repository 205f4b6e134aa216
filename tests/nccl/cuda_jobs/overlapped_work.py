"""Rank 0 queues an all_reduce, computes on the CPU in one long call, and only then sends what rank 1 waits for.

Its host stands on one line beside a GPU that spins, as a host that waits does. With the argument `hang`, it does wait:
on a line that shows no sync, for a receive whose send comes after its own.
"""

import hashlib
import sys
import time

import torch
import torch.distributed as dist
from common import TIMEOUT, setup


def hash_for(seconds):
    started = time.monotonic()
    hashlib.pbkdf2_hmac("sha256", b"shard", b"", 200_000)
    rounds = int(200_000 * seconds / (time.monotonic() - started))
    hashlib.pbkdf2_hmac("sha256", b"shard", b"", rounds)


def first_stage(block, total, stage_group, is_late):
    reduction = dist.all_reduce(total, async_op=True)
    if is_late:
        hash_for(12)
    dist.send(block, 1, stage_group)
    reduction.wait()


def last_stage(block, total, stage_group):
    dist.recv(block, 0, stage_group)
    dist.all_reduce(total)


def receive_first(block, rank, stage_group):
    dist.recv(block, 1 - rank, stage_group)  # <-
    if block[0]:
        print("received")


def main():
    rank, device = setup()
    stage_group = dist.new_group(timeout=TIMEOUT)
    block, total = torch.zeros(1024, device=device), torch.zeros(8, device=device)
    dist.all_reduce(total)  # The first use of a group or of a link blocks the host.
    for source in (0, 1):
        (dist.send if rank == source else dist.recv)(block, 1 - rank, stage_group)
    for step in range(8):
        if step == 5 and "hang" in sys.argv:
            receive_first(block, rank, stage_group)
        elif rank == 0:
            first_stage(block, total, stage_group, is_late=step == 5)
        else:
            last_stage(block, total, stage_group)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
