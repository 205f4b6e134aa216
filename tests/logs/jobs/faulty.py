"""Three ranks train on gloo, and at step 4 rank 1 does what the first argument says."""

import datetime
import os
import pathlib
import re
import signal
import sys
import time

import torch
import torch.distributed as dist

RANKS, FAULTY_RANK, FAULTY_STEP = 3, 1, 4


def go_wrong(fault):
    if fault in ("stuck", "interrupted"):
        while True:
            pathlib.Path("stuck").touch()
            time.sleep(600)
    if fault == "slow":
        time.sleep(2)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raises":
        raise ValueError("label 7 is out of range")


def train(rank, fault, address):
    dist.init_process_group("gloo", address, rank=rank, world_size=RANKS)
    for step in range(8):
        group, size = None, 6
        if step == FAULTY_STEP and fault == "stuck":
            group = dist.new_group()
            dist.barrier()
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)
        if step == FAULTY_STEP and rank == FAULTY_RANK:
            go_wrong(fault)
            size = 600 if fault == "mismatch" else size
        dist.all_reduce(torch.ones(size), group=group)
        if rank == 0:
            print(f"step {step} loss {1 / (step + 1):.4f}", flush=True)
    dist.destroy_process_group()
    if rank == 0:
        print("Training finished", flush=True)


def exit_in_order(rank, fault, address):
    """mp.spawn prints only the error of the first rank to exit. That is a race, which ECHO_FIRST decides."""
    try:
        train(rank, fault, address)
    except Exception as error:
        if bool(re.search("by peer|Broken pipe", str(error))) != ("ECHO_FIRST" in os.environ):
            dist.destroy_process_group()
            time.sleep(600)
        raise


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), sys.argv[1], "env://")
    else:
        torch.multiprocessing.spawn(exit_in_order, (sys.argv[1], f"file://{os.getcwd()}/store"), RANKS)
