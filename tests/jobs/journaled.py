"""A healthy job that makes collectives in every way, and saves each rank's journal.

Usage: journaled.py BACKEND ddp|plain
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS = 4
PART_BYTES = int(os.environ["JOURNAL_BYTES"])

backend, kind = sys.argv[1:]
rank = int(os.environ["RANK"])
device = torch.device("cpu" if backend == "gloo" else f"cuda:{rank}")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group(backend)

layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3))).to(device)
layers.register_buffer("scale", torch.ones(2, device=device))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001) if kind == "ddp" else layers
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def total(value):
    dist.all_reduce(value)
    return value


# As when one rank has recompiled too often. A graph break would be an error.
if rank == 0:
    total = torch.compile(total, backend="aot_eager", fullgraph=True)

for _ in range(STEPS):
    model(torch.ones(2, 16).to(device)).sum().backward()
    total(torch.ones(5).to(device))
    if rank == 0:
        dist.send(torch.ones(1).to(device), 1)
    else:
        dist.recv(torch.ones(1).to(device), 0)
    optimizer.step()
    dist.broadcast(torch.ones(7).to(device), 0)  # <-

dist.all_gather_into_tensor(torch.ones(2).to(device), torch.ones(1).to(device))
dist.barrier()
with open(Path(os.environ["WHYHANG_PROBE_DIR"], "journals").read_text(), "rb") as memory:
    Path(f"journal{rank}").write_bytes(os.pread(memory.fileno(), PART_BYTES, os.getpid() * PART_BYTES))
dist.destroy_process_group()
