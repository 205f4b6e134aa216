"""Hangs after a rank has died: it exits on bad data, and a child that it forked keeps its sockets open.

Start 3 ranks from a shell loop, which ends none of them when one fails.
"""

import multiprocessing
import os
import time

import torch
import torch.distributed as dist


def prefetch():
    while True:
        time.sleep(60)


def main():
    dist.init_process_group("gloo")
    multiprocessing.get_context("fork").Process(target=prefetch, daemon=True).start()
    for step in range(100):
        batch = torch.randn(8) if (dist.get_rank(), step) != (2, 30) else torch.empty(0)
        if len(batch) == 0:
            os._exit(1)
        dist.all_reduce(batch)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
