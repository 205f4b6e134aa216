"""What the jobs in this folder share. Each hangs; given `healthy`, it is slow at the same place instead.

A job marks the lines that a report may name with an arrow, and calls `onset()` just before it goes wrong.
"""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing

HEALTHY = "healthy" in sys.argv
SLOW_S = 6
_LONGEST_WAIT_S = 200


def _is_time_to_stop(end):
    """A test that must see the job called slow names a file in SLOW_UNTIL, and makes it when it has."""
    file = os.environ.get("SLOW_UNTIL")
    if file and not os.path.exists(file):
        return time.monotonic() >= end + _LONGEST_WAIT_S
    return time.monotonic() >= end


def work(seconds=SLOW_S):
    end = time.monotonic() + seconds
    while seconds and not _is_time_to_stop(end):
        torch.ones(64, 64).matmul(torch.ones(64, 64))


def trickle(write, seconds=SLOW_S):
    end = time.monotonic() + seconds
    while not _is_time_to_stop(end):
        write(b"x" * 4096)
        time.sleep(0.1)


def onset():
    print("onset {}".format(time.time()), flush=True)


def train(steps=3):
    weight = torch.ones(4, requires_grad=True)
    for _ in range(steps):
        weight.sum().backward()
        if dist.is_initialized():
            dist.all_reduce(weight.grad)


def _member(rank, main, size, store):
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=size)
    main(rank)
    dist.barrier()
    dist.destroy_process_group()


def launch(main, size, start_method="fork"):
    store = os.path.join(tempfile.mkdtemp(), "store")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        main(dist.get_rank())
        dist.barrier()
        dist.destroy_process_group()
    else:
        torch.multiprocessing.start_processes(_member, (main, size, store), size, start_method=start_method)
