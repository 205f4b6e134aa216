"""A prefetch task fails, its future is never read, and the loop waits for its batch."""

import concurrent.futures
import queue

from common import HEALTHY, onset, train, work

batches = queue.Queue()


def prefetch(index):
    if index == 3 and HEALTHY:
        work()
    elif index == 3:
        onset()
        raise OSError("shard 3 is truncated")  # <-
    batches.put(index)


pool = concurrent.futures.ThreadPoolExecutor(1)
for index in range(5):
    pool.submit(prefetch, index)
    batches.get()
    train(1)
