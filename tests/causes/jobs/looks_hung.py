"""Healthy jobs that are quiet for a long time, each meant to fool the rule for a stop. The argument names one."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import mmap
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import types
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PAUSE_S = 14
READY = Path("ready")
SAMPLES = [{"id": number, "text": "a sample"} for number in range(PAUSE_S)]


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        hashlib.sha256(bytes(1 << 20)).digest()


def grade(sample):
    time.sleep(1)  # A service's rate limit.
    return len(sample["text"])


def wait_until_ready():
    while not READY.exists():
        time.sleep(0.3)


def beside(function):
    """Run it in a process that is not this one's descendant, as a job script would."""
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            function()
        os._exit(0)
    os.wait()


def member(rank, size, function):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def ranks(size, function, join=True):
    return torch.multiprocessing.start_processes(member, (size, function), size, join=join, start_method="fork")


def on_rank_0(function):
    ranks(2, lambda rank: function() if rank == 0 else None)


# Loops that get on, and compute next to nothing.


def a_list_of_samples():
    def evaluate():
        for sample in SAMPLES:
            grade(sample)

    on_rank_0(evaluate)


def a_list_that_empties():
    def evaluate():
        todo = list(SAMPLES)
        while todo:
            grade(todo.pop())

    on_rank_0(evaluate)


def a_counter_in_an_object():
    def evaluate():
        state = types.SimpleNamespace(done=0)
        while state.done < len(SAMPLES):
            grade(SAMPLES[state.done])
            state.done += 1

    on_rank_0(evaluate)


def a_comprehension():
    on_rank_0(lambda: [grade(sample) for sample in SAMPLES])


def pages_from_a_generator():
    def pages():
        number = 0
        while True:
            yield grade(SAMPLES[number])
            number += 1
            if number == len(SAMPLES):
                break

    on_rank_0(lambda: sum(pages()))


def a_pool_of_graders():
    def evaluate():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            list(pool.map(grade, SAMPLES))

    on_rank_0(evaluate)


def a_loop_in_a_task():
    async def evaluate():
        for _ in SAMPLES:
            await asyncio.sleep(1)

    on_rank_0(lambda: asyncio.run(evaluate()))


def a_loop_in_a_shell():
    script = f"for shard in $(seq {PAUSE_S}); do echo $shard > shard-$shard; sleep 1; done"
    on_rank_0(lambda: subprocess.run(script, shell=True, check=True))


# Work in a process that nothing is seen to wait for.


def copies_by_short_children():
    script = f"for shard in $(seq {2 * PAUSE_S}); do head -c 1000000 /dev/zero > shard; sleep 0.5; done; touch ready"
    beside(lambda: os.execlp("sh", "sh", "-c", script))
    ranks(2, lambda rank: wait_until_ready())


def a_slow_download():
    def download():
        with open("shard", "wb", buffering=0) as shard:
            for _ in range(5 * PAUSE_S):
                shard.write(bytes(16_000))
                time.sleep(0.2)
        READY.touch()

    beside(download)
    ranks(2, lambda rank: wait_until_ready())


def work_in_bursts():
    def prepare():
        for _ in range(PAUSE_S // 3 + 1):
            compute(0.7)
            time.sleep(2.3)
        READY.touch()

    beside(prepare)
    ranks(2, lambda rank: wait_until_ready())


def a_mapped_file_and_an_event():
    def fill():
        with open("cache", "w+b") as file:
            file.truncate(PAUSE_S << 22)
            view = mmap.mmap(file.fileno(), 0)
            for block in range(4 * PAUSE_S):
                view[block << 20 : (block + 1) << 20] = bytes(1 << 20)
                time.sleep(0.25)
        READY.touch()

    def wait(rank):
        cancelled = threading.Event()
        while not READY.exists():
            cancelled.wait(0.5)

    beside(fill)
    ranks(2, wait)


def a_server_that_waits_for_an_index():
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        client = listener.accept()[0]
        wait_until_ready()
        client.sendall(b"!")

    beside(serve)
    beside(lambda: (compute(PAUSE_S), READY.touch()))
    on_rank_0(lambda: socket.create_connection(listener.getsockname()).recv(1))


def a_named_pipe():
    os.mkfifo("results")
    beside(lambda: (compute(PAUSE_S), Path("results").write_text("done")))
    on_rank_0(Path("results").read_text)


def a_key_from_a_scorer():
    beside(lambda: (compute(PAUSE_S), dist.FileStore("scores").set("score", "1")))
    on_rank_0(lambda: dist.FileStore("scores").wait(["score"]))


def a_semaphore_of_a_stager():
    staged = multiprocessing.get_context("fork").Semaphore(0)
    beside(lambda: (compute(PAUSE_S), staged.release()))
    on_rank_0(staged.acquire)


# What looks like a proof.


def a_time_out_that_a_decorator_catches():
    @contextlib.contextmanager
    def best_effort():
        with contextlib.suppress(RuntimeError):
            yield

    def main(rank):
        side = dist.new_group(timeout=timedelta(seconds=PAUSE_S))
        if rank == 0:
            best_effort()(dist.all_reduce)(torch.ones(1), group=side)

    ranks(2, main)


def a_receive_with_a_limit():
    def main(rank):
        side = dist.new_group()
        request = dist.irecv(torch.ones(1), 1 - rank, group=side)
        with contextlib.suppress(RuntimeError):
            request.wait(timedelta(seconds=PAUSE_S))

    ranks(2, main)


def zeros_of_two_types():
    def main(rank):
        if rank == 2:
            compute(PAUSE_S)
        dist.all_reduce(torch.zeros(4, dtype=torch.int32 if rank == 0 else torch.float32))

    ranks(3, main)


def a_trial_that_deadlocks_beside_the_work():
    trial = ranks(2, lambda rank: dist.recv(torch.ones(1), 1 - rank), join=False)
    compute(PAUSE_S)
    for process in trial.processes:
        process.kill()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
