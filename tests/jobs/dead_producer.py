"""A child that feeds a queue dies of an error."""

import multiprocessing

from common import HEALTHY, onset, train, work


def produce(batches):
    for index in range(5):
        if index == 3 and HEALTHY:
            work()
        elif index == 3:
            onset()
            raise KeyError("label")  # <-
        batches.put(index)


context = multiprocessing.get_context("fork")
batches = context.Queue()
context.Process(target=produce, args=(batches,)).start()
for _ in range(5):
    batches.get()
    train(1)
