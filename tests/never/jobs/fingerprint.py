"""Trains with DDP, runs out of memory once, and prints all that a watcher might have changed. Runs on Python 3.6.

Under whyhang, it stands still in the middle until it has been captured twice.
"""

import gc
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import weakref

import torch
import torch.distributed as dist
from torch import nn


class Hungry(nn.Module):
    size = 1

    def forward(self, batch):
        activations = batch * 2
        self.latest = weakref.ref(activations)
        torch.empty(self.size)
        return activations


def stand_still():
    folder, captures = os.environ.get("WHYHANG_PROBE_DIR"), set()
    while folder and len(captures) < 2:
        time.sleep(0.2)
        snapshot = os.path.join(folder, str(os.getpid()) + ".snapshot")
        if os.path.exists(snapshot):
            captures.add(os.stat(snapshot).st_mtime)


def is_freed_after_a_capture():
    tensor = torch.ones(8)
    reference = weakref.ref(tensor)
    stand_still()
    del tensor
    return reference() is None


def member(rank, store):
    if rank:  # In torch 2.9 and 2.10 gloo prints a line on each rank, and those would race.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    random.seed(rank)
    hungry = Hungry()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), hungry, nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=8, shuffle=True, num_workers=1)
    show = print if rank == 0 else lambda *_: None
    gc.disable()  # What is freed must be freed at once.
    for step, batch in enumerate(loader):
        hungry.size = 1 << 55 if step == 3 else 1
        try:
            loss = model(batch).pow(2).mean()
        except RuntimeError as error:
            show("caught", type(error).__name__)
            optimizer.zero_grad()
            loss = None
        if loss is None:
            show("freed after the error:", hungry.latest() is None)
            continue
        loss.backward()
        optimizer.step()
        show("loss", loss.item().hex())
        if step == 5 and rank == 0:
            show("freed after a capture:", is_freed_after_a_capture())
    show("random", random.random(), torch.rand(1).item(), "collector", gc.isenabled())
    show("cuda", torch.cuda._initialized, "tracers", sys.gettrace(), sys.getprofile())
    show("collectives", getattr(dist.group.WORLD, "_get_sequence_number_for_group", int)())
    show("threads", [thread.name for thread in threading.enumerate() if "Feeder" not in thread.name])
    show("signals", [callable(signal.getsignal(n)) for n in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    ours = ("WHYHANG_", "PYTHONPATH", "TORCH_FR_BUFFER_SIZE", "TORCH_FR_DUMP_TEMP_FILE")
    show("variables", sorted(name for name in os.environ if not name.startswith(ours)))
    show("path", [entry for entry in sys.path if not entry.startswith(tempfile.gettempdir() + "/tmp")])
    dist.barrier()


if __name__ == "__main__":
    meeting_place = os.path.join(tempfile.mkdtemp(), "store")
    forks = multiprocessing.get_context("fork")
    ranks = [forks.Process(target=member, args=(rank, meeting_place)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
