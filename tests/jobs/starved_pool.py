"""Both threads of a pool wait for tasks that are queued behind them."""

import concurrent.futures
import threading

from common import HEALTHY, onset, train, work

pool = concurrent.futures.ThreadPoolExecutor(4 if HEALTHY else 2)
both_in = threading.Barrier(2)


def encode():
    both_in.wait()
    return pool.submit(work).result()  # <-


train()
onset()
for future in [pool.submit(encode) for _ in range(2)]:
    future.result()
