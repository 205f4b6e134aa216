"""Hangs in a rank's own code: it takes a delay in milliseconds for one in seconds. Run it on 2 ranks."""

import time

import torch
import torch.distributed as dist


def fetch_reward(step):
    """The service asks rank 1 to slow down at step 40."""
    retry_after_ms = 30_000 if (dist.get_rank(), step) == (1, 40) else 0
    time.sleep(retry_after_ms)
    return torch.rand(1)


def main():
    dist.init_process_group("gloo")
    for step in range(100):
        reward = fetch_reward(step)
        dist.all_reduce(reward)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
