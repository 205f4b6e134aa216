"""native_waits.py NAME [healthy]. Waits that Python's frames say nothing about."""

import ctypes
import multiprocessing
import os
import sys
import threading

import torch

NAME, HEALTHY = sys.argv[1], "healthy" in sys.argv


def train():
    torch.randn(512, 512).exp().sum()  # <- openmp


def load(library):
    ctypes.CDLL(None).dlopen(library.encode(), os.RTLD_NOW)  # <- loader


if __name__ == "__main__":
    torch.ones(4, requires_grad=True).sum().backward()
    if NAME == "openmp":
        torch.set_num_threads(2)
        train()
        trainer = multiprocessing.get_context("spawn" if HEALTHY else "fork").Process(target=train)
        trainer.start()
        trainer.join()
    else:
        threading.Thread(target=load, args=("./plugin.so",), name="plugins").start()
        while not os.path.exists("loading"):
            pass
        ctypes.CDLL(None).dlopen(b"libz.so.1", os.RTLD_NOW)
