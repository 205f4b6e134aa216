"""A three-stage pipeline. The first stage posts its receive early, and now and then indexes a new shard on the CPU."""

import hashlib
import time

import torch
import torch.distributed as dist
from common import log, setup


def index_shard(seconds):
    started = time.monotonic()
    hashlib.pbkdf2_hmac("sha256", b"shard", b"", 200_000)
    rounds = int(200_000 * seconds / (time.monotonic() - started))
    return hashlib.pbkdf2_hmac("sha256", b"shard", b"", rounds)


def main():
    rank, device = setup()
    hidden, result = torch.zeros(1 << 20, device=device), torch.zeros(1 << 20, device=device)
    for step in range(10):
        if rank == 0:
            if step == 0:  # The first transfer on a link blocks the host.
                dist.send(hidden, 1)
            request = dist.irecv(result, 2)
            if step == 5:
                index_shard(12)
            if step > 0:
                dist.send(hidden, 1)
            request.wait()
        else:
            dist.recv(hidden, rank - 1)
            dist.send(hidden, (rank + 1) % 3)
        log(f"step {step} mean {result.mean().item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
