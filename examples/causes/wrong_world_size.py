"""Hangs at the rendezvous: it starts 2 ranks of a world of 3. Run it with plain Python."""

import tempfile

import torch.distributed as dist
import torch.multiprocessing as mp

WORLD_SIZE = 3


def train(rank, url):
    dist.init_process_group("gloo", url, rank=rank, world_size=WORLD_SIZE)
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(train, args=(f"file://{tempfile.mkdtemp()}/store",), nprocs=2)
