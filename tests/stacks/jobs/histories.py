"""Hangs that each source of history could get wrong, for torch 2.5 and later. Usage: histories.py NAME [healthy]

With `healthy`, the same place is slow instead. An arrow and a name mark the lines that a report may give.
"""

import os
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

HEALTHY = "healthy" in sys.argv
FOLDER = tempfile.mkdtemp()
GROUPS = []
"""In torch 2.7, freeing a gloo group just after a collective can deadlock on the GIL."""


def work(seconds=6):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(64, 64).matmul(torch.ones(64, 64))


def join(rank, backend="gloo", store="store"):
    dist.init_process_group(backend, init_method=f"file://{FOLDER}/{store}", rank=rank, world_size=3)


def be_late(rank):
    if rank == 1:
        work() if HEALTHY else threading.Event().wait()  # <- late_rank, unknown_backend, from_native_code, in_a_future


def skip_one(rank):
    for step in range(8):
        work(6 * (HEALTHY and (rank, step) == (1, 5)))
        if HEALTHY or (rank, step) != (1, 5):
            dist.all_reduce(torch.ones(4))  # <- second_life, two_backends, skipped_on_unknown_backend
        dist.broadcast(torch.ones(2), 0)


def late_rank(rank):
    join(rank)
    dist.all_reduce(torch.ones(4))
    be_late(rank)
    dist.all_reduce(torch.ones(4))


def second_life(rank):
    """The healthy rank 1 is first late before it has made any call in its new groups."""
    join(rank, store="first")
    for _ in range(20):
        dist.all_reduce(torch.ones(8))
    GROUPS.append(dist.group.WORLD)
    dist.destroy_process_group()
    join(rank)
    time.sleep(3 * (HEALTHY and rank == 1))
    skip_one(rank)


def two_backends(rank):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    join(rank, "cpu:gloo,cuda:fake")
    skip_one(rank)


class Relay(dist.ProcessGroup):
    """It passes each call to a group that has no name."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._inner = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "relay"

    def allreduce(self, *arguments):
        return self._inner.allreduce(*arguments)

    def broadcast(self, *arguments):
        return self._inner.broadcast(*arguments)

    def barrier(self, opts):
        return self._inner.barrier(opts)


def unknown_backend(rank):
    dist.Backend.register_backend("relay", Relay, devices=["cpu"])
    join(rank, "relay")
    dist.all_reduce(torch.ones(4))
    be_late(rank)
    dist.all_reduce(torch.ones(4))


def skipped_on_unknown_backend(rank):
    dist.Backend.register_backend("relay", Relay, devices=["cpu"])
    join(rank, "relay")
    skip_one(rank)


def from_native_code(rank):
    """As DTensor communicates."""
    join(rank)
    for step in range(4):
        be_late(rank if step == 3 else None)
        functional.all_reduce(torch.ones(4), "sum", dist.group.WORLD).sum().item()


def in_a_future(rank):
    join(rank)
    be_late(rank)
    dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()


def member(rank):
    globals()[sys.argv[1]](rank)
    dist.all_reduce(torch.ones(1))
    os._exit(0)


torch.multiprocessing.start_processes(member, nprocs=3, start_method="fork")
