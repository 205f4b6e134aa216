"""Stands in for the parts of CUDA that the probe must be careful with, and notes each use in the file `uses`."""

import threading
import types

import torch

c10d = torch._C._distributed_c10d
capturing = threading.Event()


def note(what):
    with open("uses", "a") as file:
        print(what, file=file)


def noting(what, result):
    def call(*arguments):
        if threading.current_thread() is not threading.main_thread() or capturing.is_set():
            note(what)
        return result(*arguments)

    return call


def watch_dumps():
    dump = c10d._dump_nccl_trace

    def watched(entries=True, *options):
        if entries:
            note("entries during a capture" if capturing.is_set() else "entries")
        return dump(entries, *options)

    c10d._dump_nccl_trace = watched


def start():
    """With two GPUs, of which the process uses the second."""
    torch.cuda._initialized = True
    torch.cuda.device_count = noting("device_count", lambda: 2)
    torch.cuda.memory_stats = noting("memory_stats", lambda device: {})
    torch.cuda.get_device_properties = noting("properties", lambda index: types.SimpleNamespace(uuid=index + 1))
    torch._C._cuda_hasPrimaryContext = noting("context", lambda index: index == 1)


def graph():
    base = torch.cuda.CUDAGraph.__mro__[1]
    base.capture_begin = lambda *_, **named: capturing.set()
    base.capture_end = lambda *_: capturing.clear()
    base.__init__ = lambda *_: None
    base.__new__ = lambda kind, *_: object.__new__(kind)
    return torch.cuda.CUDAGraph()
