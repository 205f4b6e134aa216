"""Three gloo ranks dump their Flight Recorders while ranks 0 and 2 wait for rank 1."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch._inductor.codecache  # A dump with frames imports this; once is enough.
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
c10d = torch._C._distributed_c10d


def worker(rank, folder):
    store = dist.FileStore(str(folder / "store"), 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    for _ in range(5):
        dist.all_reduce(torch.ones(4))
    while not all(entry["retired"] for entry in json.loads(c10d._dump_fr_trace_json())["entries"]):
        time.sleep(0.01)
    if rank != 1:
        dist.all_reduce(torch.ones(2, 3), async_op=True)
    for kind, dump in (("json", c10d._dump_fr_trace_json()), ("pickle", c10d._dump_fr_trace())):
        (folder / kind).mkdir(exist_ok=True)
        (folder / kind / f"trace_{rank}").write_bytes(dump)
    store.set(f"dumped {rank}", "")
    store.wait([f"dumped {other}" for other in range(3)])
    os._exit(0)


torch.multiprocessing.start_processes(worker, (Path(sys.argv[1]),), nprocs=3, start_method="fork")
