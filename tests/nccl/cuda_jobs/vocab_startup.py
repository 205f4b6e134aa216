"""Waits for a vocabulary server before it builds the model."""

import socket

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, log, mlp, setup
from torch.nn.parallel import DistributedDataParallel


def fetch_vocabulary(cached):
    if cached:
        return 10
    server = socket.create_server(("127.0.0.1", 0))  # Takes connections, and is never served.
    with socket.create_connection(server.getsockname()) as connection:
        return int(connection.recv(16))  # <-


def main():
    rank, device = setup()
    log("loading the vocabulary")
    words = fetch_vocabulary(cached=rank != 1)
    model = DistributedDataParallel(mlp(outputs=words).to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(50):
        F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
