"""Hangs in a deadlock: two threads take two locks in opposite orders. Run it with plain Python."""

import threading
import time

import torch


class ReplayBuffer:
    def __init__(self):
        self.items = [torch.randn(32)]
        self.items_lock = threading.Lock()
        self.stats_lock = threading.Lock()

    def add(self, item):
        with self.items_lock:
            time.sleep(0.01)
            with self.stats_lock:
                self.items.append(item)

    def sample(self):
        with self.stats_lock:
            time.sleep(0.01)
            with self.items_lock:
                return self.items[-1]


def collect(buffer):
    while True:
        buffer.add(torch.randn(32))


def main():
    buffer = ReplayBuffer()
    threading.Thread(target=collect, args=(buffer,), name="collector", daemon=True).start()
    for _ in range(1000):
        buffer.sample().square().mean()


if __name__ == "__main__":
    main()
