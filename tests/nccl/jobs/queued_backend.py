"""A c10d backend that queues as NCCL does, on the CPU build of torch, for the tests of what the probe asks of CUDA.

Those need a recorder whose dumps can be watched, CUDA graphs and a lost GPU, which the stand-in for GPUs does not have.
Every other job on NCCL runs on the stand-in.

A collective returns at once. It finishes when every rank has queued the same operation and size at that place, and
the host spins only where it reads a value. Its records are offered where NCCL's Flight Recorder offers them.
"""

import ctypes
import functools
import inspect
import mmap
import os
import pickle
import sys
import threading
import zlib

import torch
import torch.distributed as dist
from recorder import Recorder

CAPACITY = 4096
c10d = torch._C._distributed_c10d
_yield_core = ctypes.CDLL(None).sched_yield
_item = torch.Tensor.item
_recorder = Recorder({})


class QueuedGroup(dist.ProcessGroup):
    def __init__(self, rank, size):
        super().__init__(rank, size)
        self._finished, self._lock = 0, threading.Lock()
        _recorder.groups["0"] = range(size)
        with open(os.environ["QUEUED_FILE"], "a+b") as file:
            file.truncate(CAPACITY * size * 4)
            self._queues = memoryview(mmap.mmap(file.fileno(), 0)).cast("I")
        for name in ("allreduce", "barrier"):
            setattr(self, name, functools.partial(self._dispatch, name))

    def _dispatch(self, name, *arguments, **named):
        """What wraps the class's methods must miss DDP's calls from C++, as it does with a real backend."""
        method = getattr(QueuedGroup, name)
        from_python = sys._getframe(1).f_globals is vars(dist.distributed_c10d)
        return (method if from_python else inspect.unwrap(method))(self, *arguments, **named)

    def getBackendName(self):
        return "nccl"

    def allreduce(self, tensors, *options):
        return self._call("all_reduce", tensors)

    def barrier(self, *options, **named):
        work = self._call("all_reduce_barrier", [torch.zeros(1)])
        self.synchronize()
        return work

    def _call(self, title, tensors):
        tensor, place = tensors[0], len(_recorder.entries)
        dtype = tensor.type().removeprefix("torch.").removesuffix("Tensor")
        _recorder.record("0", title, tensor.shape, dtype=dtype, frames=_frames())
        self._queues[place * self.size() + self.rank()] = zlib.crc32(f"{title} {dtype} {tensor.numel()}".encode())
        future = torch.futures.Future()
        future.set_result(tensors)
        return c10d._create_work_from_future(future)

    def first_unfinished(self):
        with self._lock:
            for entry in _recorder.entries[self._finished :]:
                queued = set(self._queues[self._finished * self.size() :][: self.size()])
                if len(queued) > 1 or 0 in queued:
                    return entry
                _recorder.finish(entry)
                self._finished += 1
        return None

    def synchronize(self):
        while self.first_unfinished():
            _yield_core()


def _dump(includeCollectives=True, includeStackTraces=True, onlyActive=False):
    if dist.is_initialized():
        dist.group.WORLD.first_unfinished()
    return pickle.dumps(_recorder.dump(includeCollectives, includeStackTraces, onlyActive), 2)


def _frames():
    frame, frames = sys._getframe(), []
    while frame := frame.f_back:
        if frame.f_globals is not globals():
            frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
    return frames


def _create(store, rank, size, timeout):
    group = QueuedGroup(rank, size)

    def item(tensor):
        group.synchronize()
        return _item(tensor)

    torch.Tensor.item = item
    return group


def launch(main, ranks):
    store = f"file://{os.environ['QUEUED_FILE']}.store"

    def start(rank):
        dist.init_process_group("queued", store, world_size=ranks, rank=rank)
        main(rank)
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(start, nprocs=ranks, start_method="fork")


dist.Backend.register_backend("queued", _create, devices=["cpu"])
c10d._dump_nccl_trace = _dump
