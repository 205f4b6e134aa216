"""Jobs in which something fails besides the thread that hangs. The first argument names the function to run.

Given `healthy`, a job whose failure is the cause is slow at that place instead.
"""

import concurrent.futures
import gc
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref

import torch
import torch.distributed as dist
from common import HEALTHY, launch, train, work
from torch.utils.checkpoint import checkpoint

FORK = multiprocessing.get_context("fork")


def fail(error):
    if not HEALTHY:
        raise error
    work()


# The failure is what the job waits for.


class Replica(FORK.Process):
    def __init__(self, channel):
        super().__init__()
        self.channel = channel

    def run(self):
        fail(ValueError("the prompt is too long"))
        self.channel.send("answer")


def dead_replica():
    ours, theirs = FORK.Pipe()
    Replica(theirs).start()
    ours.recv()


def score():
    fail(KeyError("reward"))


def unread_pool_result():
    scores = queue.Queue()
    with FORK.Pool(1) as pool:
        pool.apply_async(score, callback=scores.put)
        scores.get()


def join_as(rank, store):
    if rank == 1:
        fail(KeyError("banded"))
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
    dist.barrier()


def failed_actor():
    store = os.path.join(tempfile.mkdtemp(), "store")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=FORK) as pool:
        pool.submit(join_as, 1, store)
        join_as(0, store)


def collate(samples):
    if HEALTHY:
        work()
        return samples
    return (sample for sample in samples)


def unpicklable_batch():
    for _ in torch.utils.data.DataLoader([1], num_workers=1, collate_fn=collate, multiprocessing_context=FORK):
        train(1)


def report(results):
    results.put(collate([1]))


def unpicklable_result():
    results = FORK.Queue()
    run_to_its_end(FORK.Process(target=report, args=(results,)))
    results.get()


class Encoder(torch.nn.Module):
    def forward(self):
        return work() if HEALTHY else torch.empty(1 << 60, dtype=torch.uint8)


def encode(results):
    try:
        results.put(Encoder()())
    except RuntimeError:
        return


def helper_gave_up():
    results = FORK.Queue()
    helper = FORK.Process(target=encode, args=(results,))
    helper.start()
    helper.join()
    results.get()


def crash(_):
    if not HEALTHY:
        os.kill(os.getpid(), signal.SIGKILL)
    work()


def killed_pool_worker():
    with FORK.Pool(1) as pool:
        pool.map(crash, [0])


def prefetch(batches):
    fail(OSError("shard 3 is truncated"))
    batches.put(0)


def dead_thread_beside_a_bystander():
    batches = queue.Queue()
    run_to_its_end(threading.Thread(target=upload))
    threading.Thread(target=prefetch, args=(batches,)).start()
    batches.get()


# The failure is a bystander's.


def upload():
    raise PermissionError("the dashboard refuses us")


def run_to_its_end(bystander):
    bystander.start()
    bystander.join()


def thread_beside_an_event():
    run_to_its_end(threading.Thread(target=upload))
    threading.Event().wait()


def child_beside_an_event():
    run_to_its_end(FORK.Process(target=upload))
    threading.Event().wait()


def child_beside_a_mute_tool():
    run_to_its_end(FORK.Process(target=upload))
    subprocess.run(["sleep", "1000"], capture_output=True)


def future_beside_a_lock():
    lock = threading.Lock()
    concurrent.futures.ThreadPoolExecutor(1).submit(upload).exception()
    with lock, lock:
        pass


def read_future_beside_a_queue():
    batches = queue.Queue()
    try:
        concurrent.futures.ThreadPoolExecutor(1).submit(lambda: batches.put(upload())).result()
    except PermissionError:
        batches.get()


def tool_beside_a_shared_queue():
    subprocess.run(["false"])
    FORK.Queue().get()


def skip_a_sum(rank):
    train()
    if rank == 0:
        run_to_its_end(threading.Thread(target=upload))
    if rank == 2:
        dist.barrier()
    train()


def thread_beside_a_mismatch():
    launch(skip_a_sum, 3)


def routine_errors_beside_a_queue():
    batches = queue.Queue()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    for _ in range(10):
        train(1)
        pool.submit(lambda: batches.put(upload())).exception()
    batches.get()


# The stuck call runs in an odd place.


class Client:
    """Its finalizer has a thread close the connection."""

    def __init__(self):
        closer = concurrent.futures.ThreadPoolExecutor(1)
        closer.submit(int).result()
        weakref.finalize(self, lambda: closer.submit(int).result())
        self.itself = self


def finalizer_in_a_fork():
    gc.disable()
    Client()
    run_to_its_end(FORK.Process(target=gc.collect))


def block(hidden):
    dist.all_reduce(torch.ones(1))
    return hidden.sin()


def recompute_alone(rank):
    hidden = checkpoint(block, torch.ones(4, requires_grad=True), use_reentrant=False)
    if rank == 1:
        hidden.sum().backward()


def recomputed_collective():
    launch(recompute_alone, 3)


train()
globals()[sys.argv[1]]()
