"""monitored_training.py FAULT. A job that trains, in which rank 0 serves metrics and sends the others each batch.

With `starves` its reader ends early. With `skips` it leaves its loop without a word, and keeps the metrics up.
"""

import queue
import sys
import threading

import idle_server
import torch
import torch.distributed as dist


def train_on(batch):
    (weight * batch).sum().backward()
    optimizer.step()


dist.init_process_group("gloo")
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
batches = queue.Queue()
server = threading.Thread(target=idle_server.serve_http, daemon=True)
if dist.get_rank() == 0:
    server.start()
    for _ in range(3):
        batches.put(torch.ones(1))

while True:
    batch = torch.zeros(1)
    if dist.get_rank() == 0:
        if sys.argv[1] == "skips" and batches.empty():
            break
        batch = batches.get()  # <- starves
    dist.broadcast(batch, 0)
    train_on(batch)
server.join()  # <- skips
