"""A c10d backend for tests that queues as NCCL does, on CPU.

A collective returns at once. It finishes when every rank has queued the same operation and size at that place, and
the host spins only where it reads a value. Only integers really travel, which is enough for DDP to set itself up.
Its records are offered where NCCL's Flight Recorder offers them, unless QUEUED_RECORDER is 0 (there is none) or off
(it is empty). With QUEUED_SET_UP, the first call spins unrecorded until every rank has come to it.
"""

import ctypes
import datetime
import functools
import inspect
import mmap
import os
import pickle
import sys
import threading
import time
import zlib

import torch
import torch._dynamo  # DDP and the optimizers import this; once, before forking, is enough.
import torch.distributed as dist
from recorder import Recorder

CAPACITY = 4096
c10d = torch._C._distributed_c10d
_yield_core = ctypes.CDLL(None).sched_yield
_item = torch.Tensor.item
_recorder = Recorder({})


class QueuedGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store, self._timeout_s = store, timeout.total_seconds()
        self._finished, self._lock = 0, threading.Lock()
        _recorder.groups["0"] = range(size)
        with open(os.environ["QUEUED_FILE"], "a+b") as file:
            file.truncate(CAPACITY * size * 4)
            self._queues = memoryview(mmap.mmap(file.fileno(), 0)).cast("I")
        for name in ("allreduce", "allgather", "broadcast", "barrier"):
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

    def broadcast(self, tensors, options):
        work = self._call("broadcast", tensors)
        self._deliver(tensors[0], {options.rootRank: tensors[0]})
        return work

    def allgather(self, outputs, tensors, *options):
        work = self._call("all_gather", tensors, outputs[0])
        self._deliver(tensors[0], dict(enumerate(outputs[0])))
        return work

    def _call(self, title, tensors, outputs=()):
        tensor, place = tensors[0], len(_recorder.entries)
        if not place and "QUEUED_SET_UP" in os.environ:
            self._queues[self.rank()] = 1
            while 0 in self._queues[: self.size()]:
                _yield_core()
        size = sum(output.numel() for output in outputs) if outputs else tensor.numel()
        dtype = tensor.type().removeprefix("torch.").removesuffix("Tensor")
        if not tensor.is_floating_point():
            self._store.set(f"{place}/{self.rank()}", pickle.dumps(tensor.tolist()))
        entry = _recorder.record("0", title, tensor.shape, dtype=dtype, frames=_frames())
        entry["timeout_ms"] = int(self._timeout_s * 1000)
        self._queues[place * self.size() + self.rank()] = zlib.crc32(f"{title} {dtype} {size}".encode())
        future = torch.futures.Future()
        future.set_result(tensors)
        return c10d._create_work_from_future(future)

    def _deliver(self, sent, targets):
        if not sent.is_floating_point():
            self.synchronize()
            for rank, target in targets.items():
                target.copy_(torch.tensor(pickle.loads(self._store.get(f"{self._finished - 1}/{rank}"))))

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
        while entry := self.first_unfinished():
            _yield_core()
            if time.time() - entry["time_created_ns"] / 1e9 > self._timeout_s:
                self._time_out()

    def _time_out(self):
        """As torch's watchdog does: dump where the environment says, give the others time to, and abort."""
        if prefix := os.environ.get("TORCH_FR_DUMP_TEMP_FILE") or os.environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
            with open(f"{prefix}{self.rank()}", "wb") as file:
                file.write(_dump())
        time.sleep(1)
        os.abort()


def _dump(includeCollectives=True, includeStackTraces=True, onlyActive=False):
    if dist.is_initialized():
        dist.group.WORLD.first_unfinished()
    recorder = Recorder({}) if os.environ.get("QUEUED_RECORDER") == "off" else _recorder
    return pickle.dumps(recorder.dump(includeCollectives, includeStackTraces, onlyActive), 2)


def _frames():
    frame, frames = sys._getframe(), []
    while frame := frame.f_back:
        if frame.f_globals is not globals():
            frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
    return frames


def _create(store, rank, size, timeout):
    group = QueuedGroup(store, rank, size, timeout)

    def item(tensor):
        group.synchronize()
        return _item(tensor)

    def copy_to_every_device(*arguments):
        # A second communicator's kernel cannot start on a GPU on which another rank's already spins.
        while True:
            _yield_core()

    torch.Tensor.item, torch._C._broadcast_coalesced = item, copy_to_every_device
    return group


def fault_strikes(here):
    """In the healthy twin the rank computes instead, until the file that QUEUED_SLOW_UNTIL names is there."""
    until = os.environ.get("QUEUED_SLOW_UNTIL")
    while here and until and not os.path.exists(until):
        torch.ones(200, 200) @ torch.ones(200, 200)
    return here and not until


def launch(main, ranks):
    store = f"file://{os.environ['QUEUED_FILE']}.store"

    def start(rank):
        dist.init_process_group("queued", store, timeout, ranks, rank)
        main(rank)
        dist.destroy_process_group()

    timeout = datetime.timedelta(seconds=float(os.environ.get("QUEUED_TIMEOUT", 600)))
    torch.multiprocessing.start_processes(start, nprocs=ranks, start_method="fork")


dist.Backend.register_backend("queued", _create, devices=["cpu"])
if os.environ.get("QUEUED_RECORDER") != "0":
    c10d._dump_nccl_trace = _dump
