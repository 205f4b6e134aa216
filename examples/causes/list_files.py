"""Hangs on a full pipe: rank 0 waits for a child before it reads the child's output. Run it on 2 ranks."""

import subprocess

import torch.distributed as dist


def list_samples():
    lister = subprocess.Popen(["seq", "-f", "sample_%g.jpg", "100000"], stdout=subprocess.PIPE, text=True)
    lister.wait()
    return lister.stdout.read().split()


def main():
    dist.init_process_group("gloo")
    samples = [None]
    if dist.get_rank() == 0:
        samples = [list_samples()]
    dist.broadcast_object_list(samples)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
