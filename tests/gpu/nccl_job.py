"""DDP on real NCCL, with one fault chosen by the first argument. Ranks share a GPU if there are too few."""

import datetime
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

FAULT = sys.argv[1]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def share_a_gpu():
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")


def compute(seconds):
    block, end = torch.ones(8192, 8192, device="cuda"), time.monotonic() + seconds
    while time.monotonic() < end:
        (block @ block).sum().item()


def go_wrong():
    if FAULT in ("blocked", "time-out"):
        threading.Event().wait()  # <- blocked time-out
    elif FAULT == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif FAULT == "slow":
        compute(12)
    elif FAULT == "out-of-memory":
        torch.empty(1 << 42, device="cuda")  # <- out-of-memory


def main():
    if torch.cuda.device_count() < SIZE:
        share_a_gpu()
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=15 if FAULT == "time-out" else 600))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        here = (RANK, step) == (1, 12)
        if here and FAULT == "uneven":  # <- uneven
            break
        try:
            if here:
                go_wrong()
            loss = model(torch.ones(8, 256, device="cuda")).mean()
            if not (here and FAULT == "skipped"):
                dist.all_gather_into_tensor(torch.zeros(SIZE, device="cuda"), loss.detach())  # <- skipped
            loss.backward()
        except torch.cuda.OutOfMemoryError:
            continue
        optimizer.step()
        print(step, loss.item(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


main()
