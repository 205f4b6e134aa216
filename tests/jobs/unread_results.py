"""Training ends with a child that cannot flush a queue which nobody reads."""

import multiprocessing

from common import HEALTHY, onset, train, work


def score(results):
    work(6 * HEALTHY)
    results.put(bytes(1 << 20))


results = multiprocessing.get_context("fork").Queue()
multiprocessing.get_context("fork").Process(target=score, args=(results,)).start()
train()
onset()
if HEALTHY:
    results.get()
