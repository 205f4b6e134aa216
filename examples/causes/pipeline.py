"""Hangs in transport: a send and its receive have different tags. Run it on 2 ranks."""

import torch
import torch.distributed as dist


def main():
    dist.init_process_group("gloo")
    activations = torch.randn(8, 32)
    for microbatch in range(4):
        if dist.get_rank() == 0:
            dist.send(activations, dst=1, tag=microbatch)
        else:
            dist.recv(activations, src=0, tag=microbatch + 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
