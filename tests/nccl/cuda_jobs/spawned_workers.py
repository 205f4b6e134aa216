"""Starts its own workers, and joins them in turn."""

import multiprocessing
import os
import signal
import socket

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def worker(rank, port):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    rank, device = setup()
    model = DistributedDataParallel(mlp().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(50)):
        if (rank, step) == (1, 12):
            os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when the host runs out of memory.
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"step {step} loss {loss.item():.3f}")
    dist.destroy_process_group()


def main():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    workers = [multiprocessing.Process(target=worker, args=(rank, port)) for rank in range(3)]
    for process in workers:
        process.start()
    for process in workers:
        process.join()


if __name__ == "__main__":
    main()
