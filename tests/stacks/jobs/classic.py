"""Hangs as they were written for torch 1.3; this file runs on Python 3.6. Usage: classic.py NAME [healthy]

With `healthy`, the same place is slow instead. An arrow and a name mark the lines that a report may give.
"""

import multiprocessing
import os
import queue
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel, parallel_apply

HEALTHY = "healthy" in sys.argv
TOO_MUCH = 1 << 55


def work(seconds=5):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(64, 64).matmul(torch.ones(64, 64))


def prepared(*layers):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), *layers))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()


def skipped_scalar(rank):
    total, positives = torch.zeros(1), torch.zeros(1)
    for step in range(40):
        dist.all_reduce(total)
        if HEALTHY or (rank, step) != (1, 10):
            dist.all_reduce(positives)  # <- skipped_scalar
    work(5 * (HEALTHY and rank == 1))
    dist.broadcast(torch.zeros(3), 0)


def short_shard(rank):
    model, optimizer = prepared()
    samples = 40 if rank == 2 and not HEALTHY else 48
    for batch in torch.utils.data.DataLoader(torch.randn(samples, 4), batch_size=8):  # <- short_shard
        model(batch).sum().backward()
        optimizer.step()
    dist.barrier()


def lone_evaluation(rank):
    model, optimizer = prepared(nn.BatchNorm1d(4))
    train(model, optimizer, 5)
    if rank == 0:
        (model.module if HEALTHY else model)(torch.randn(8, 4))  # <- lone_evaluation
    dist.barrier()


def stuck_after_one_step(rank):
    """From torch 1.7, the second forward pass broadcasts from C++."""
    model, optimizer = prepared()
    train(model, optimizer, 1)
    if rank == 1:
        work() if HEALTHY else queue.Queue().get()  # <- stuck_after_one_step
    train(model, optimizer, 2)


class Hungry(nn.Module):
    size = 1

    def forward(self, batch):
        torch.empty(self.size)  # <- caught_in_forward
        return batch


def caught_in_forward(rank):
    hungry = Hungry()
    model, optimizer = prepared(hungry)
    for step in range(8):
        hungry.size = TOO_MUCH if step == 4 and (HEALTHY or rank == 1) else 1
        try:
            train(model, optimizer, 1)
        except RuntimeError:
            continue
    dist.barrier()


def caught_in_loss(rank):
    """The error crosses no module."""
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(8):
        try:
            output = model(torch.randn(8, 4))
            torch.empty(TOO_MUCH if step == 4 and (HEALTHY or rank == 2) else 1)  # <- caught_in_loss
            output.sum().backward()
        except RuntimeError:
            optimizer.zero_grad()
            continue
        dist.all_reduce(model.weight.grad)
        optimizer.step()
    dist.barrier()


class Replica(nn.Module):
    def forward(self, size, meeting):
        torch.empty(size)  # <- parked_in_replica
        meeting.wait()


def parked_in_replica(rank):
    meeting = threading.Barrier(2)
    torch.cuda.device = lambda device: torch.no_grad()  # parallel_apply selects a GPU for each thread.
    torch.cuda._utils._get_device_index = sys.modules[parallel_apply.__module__]._get_device_index = lambda *_, **k: 0
    size = TOO_MUCH if rank == 1 and not HEALTHY else 1
    parallel_apply([Replica(), Replica()], [(1, meeting), (size, meeting)], devices=[0, 0])
    dist.barrier()


class Laborious(torch.autograd.Function):
    @staticmethod
    def forward(context, batch):
        return batch.clone()

    @staticmethod
    def backward(context, gradient):
        if dist.get_rank() == 1:
            work() if HEALTHY else threading.Event().wait()  # <- stuck_in_backward
        return gradient


def stuck_in_backward(rank):
    """Before torch 1.6, a backward pass runs on another thread, and the caller sleeps as it does in a collective."""
    model, optimizer = prepared()
    train(model, optimizer, 3)
    Laborious.apply(model(torch.randn(8, 4))).sum().backward()


def joined(rank):
    """Always healthy: rank 2 shadows the others' last steps, in several buckets each, and then rank 1 is slow."""
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 4)))
    with model.join():
        train(model, torch.optim.SGD(model.parameters(), lr=0), 3 if rank == 2 else 6)
    dist.broadcast(torch.zeros(1), 0)
    work(5 * (rank == 1))


def receive_ring(rank):
    value = torch.zeros(1)
    if HEALTHY and rank == 0:
        dist.send(value, 1)
    dist.recv(value, (rank - 1) % 3)  # <- receive_ring
    if rank:
        dist.send(value, (rank + 1) % 3)


class Samples(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if (self.rank, index) == (2, 5):
            work() if HEALTHY else threading.Event().wait()  # <- stuck_worker
        return torch.ones(4)


def stuck_worker(rank):
    for batch in torch.utils.data.DataLoader(Samples(rank), num_workers=1):
        dist.all_reduce(batch)


def member(rank, store):
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=3)
    globals()[sys.argv[1]](rank)
    dist.barrier()


if __name__ == "__main__":
    meeting_place = os.path.join(tempfile.mkdtemp(), "store")
    ranks = [multiprocessing.Process(target=member, args=(rank, meeting_place)) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
