"""Computes for ever: rank 1 looks for a label that its batch does not have. Run it on 2 ranks, with --max-quiet."""

import random

import torch
import torch.distributed as dist


def draw_negative(labels, anchor):
    other = anchor
    while other == anchor:
        other = random.choice(labels)
    return other


def main():
    dist.init_process_group("gloo")
    for step in range(100):
        labels = [3, 3, 3, 3] if (dist.get_rank(), step) == (1, 25) else [3, 5, 7, 3]
        loss = torch.tensor(float(draw_negative(labels, labels[0])))
        dist.all_reduce(loss)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
