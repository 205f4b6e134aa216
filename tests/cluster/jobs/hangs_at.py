"""Trains alone. Its arguments are the steps at which the first launch, the second, and so on, deadlock."""

import sys
import threading
from pathlib import Path

import torch

launches = Path("launches")
with launches.open("a") as stream:
    stream.write("x")
hangs_at = sys.argv[len(launches.read_text()) :][:1]

optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), lr=0.1)
lock = threading.Lock()
for step in range(10):
    with lock:
        if [str(step)] == hangs_at:
            lock.acquire()  # <-
    optimizer.step()
print("finished")
