"""Rank 2 is given another port, while rank 0 keeps polling its store."""

import socket

import torch
import torch.distributed as dist
from common import HEALTHY, onset, train, work


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main(rank, ports):
    if HEALTHY and rank == 2:
        work()
    onset()
    address = "tcp://127.0.0.1:{}".format(ports[rank == 2 and not HEALTHY])
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=3)  # <-
    train()


torch.multiprocessing.start_processes(main, ([free_port(), free_port()],), 3, start_method="fork")
