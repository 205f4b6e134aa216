"""Hangs at its exit: nobody tells the uploading thread to stop. Run it with plain Python."""

import queue
import threading

import torch

checkpoints = queue.Queue()


def upload():
    while True:
        name = checkpoints.get()
        print(f"uploaded {name}")


def main():
    threading.Thread(target=upload, name="uploader").start()
    for epoch in range(3):
        torch.randn(8, 32).square().mean()
        checkpoints.put(f"epoch{epoch}.pt")


if __name__ == "__main__":
    main()
