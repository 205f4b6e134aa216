"""with_futures.py NAME [healthy]. The loop waits for one result, beside another task that is blocked for good."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import sys
import threading
import time

import torch

NAME, HEALTHY = sys.argv[1], "healthy" in sys.argv


def score(_=None):
    end = time.monotonic() + 7
    while HEALTHY and time.monotonic() < end:
        sum(range(1000))
    if not HEALTHY:
        os.read(os.pipe()[0], 1)  # <- thread, process, pool, torch, coroutine


async def ask():
    await asyncio.get_running_loop().run_in_executor(None, score)


torch.ones(4, requires_grad=True).sum().backward()
if NAME == "thread":
    pool, done = concurrent.futures.ThreadPoolExecutor(2), threading.Event()
    pool.submit(lambda: done.wait())
    pool.submit(score).result()
    done.set()
elif NAME == "process":
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        pool.submit(score).result()
elif NAME == "pool":
    with multiprocessing.Pool(2) as pool:
        pool.map(score, [0])
elif NAME == "torch":
    future = torch.futures.Future()
    threading.Thread(target=lambda: future.set_result(score())).start()
    future.wait()
else:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(ask(), loop).result()
