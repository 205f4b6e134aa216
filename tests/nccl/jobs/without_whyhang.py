"""A job for `attach`. With the argument `skips`, rank 1 leaves out one all_reduce; with `pauses`, it is only late.

Its other arguments: the backend, and `unix`, `tcp` or `none` for torch's worker server.
"""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _WorkerServer
from torch.distributed.elastic.control_plane import worker_main


def wait_for_go():
    while not os.path.exists("go"):
        time.sleep(0.05)  # late


def train(rank, device, fault):
    gradients = torch.ones(100, device=device)
    count = torch.ones(1, device=device)
    for step in range(8):
        is_odd_one = step == 5 and rank == 1
        if step == 5:
            print("at step 5", flush=True)
        if is_odd_one and fault == "pauses":
            wait_for_go()
        if not (is_odd_one and fault == "skips"):
            dist.all_reduce(count)  # <-
        dist.all_reduce(gradients)
        gradients.sum().item()


def main(fault, backend, server):
    rank = int(os.environ["RANK"])
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = "dumps/rank_"  # Set late, as frameworks do, so procfs does not show it.
    with contextlib.ExitStack() as servers:
        if server == "unix":
            os.environ["TORCH_WORKER_SERVER_SOCKET"] = f"server{rank}.sock"
            servers.enter_context(worker_main())
        elif server == "tcp":  # As `start_debug_server` does, but on loopback only.
            servers.callback(_WorkerServer("127.0.0.1", 0).shutdown)
        dist.init_process_group(backend)
        train(rank, device, fault)
        dist.destroy_process_group()
    print("finished", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
