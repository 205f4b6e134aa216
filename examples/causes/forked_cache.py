"""Hangs in the loader: its worker is forked while a thread holds a lock. Run it with plain Python."""

import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self):
        self.cache_lock = threading.Lock()
        self.warming = threading.Event()
        threading.Thread(target=self.warm_cache).start()
        self.warming.wait()

    def warm_cache(self):
        with self.cache_lock:
            self.warming.set()
            time.sleep(2)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        with self.cache_lock:
            return torch.randn(3, 8, 8)


def main():
    loader = DataLoader(Images(), batch_size=8, num_workers=1, multiprocessing_context="fork")
    for images in loader:
        images.mean()


if __name__ == "__main__":
    main()
