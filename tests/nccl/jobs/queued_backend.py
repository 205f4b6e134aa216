"""A c10d backend for tests that queues as NCCL does, on CPU.

A collective returns at once. It finishes when every rank has queued the same operation and size at that place, and
the host spins only where it reads a value. Only integers really travel, which is enough for DDP to set itself up.
Unless QUEUED_RECORDER is 0, its records are offered where NCCL's Flight Recorder offers them.
"""

import ctypes
import datetime
import mmap
import os
import pickle
import sys
import threading
import time
import types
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
        # Not methods of the class: what wraps those must miss DDP's calls from C++, as it does with a real backend.
        self.allreduce, self.allgather = self._allreduce, self._allgather
        self.broadcast, self.barrier = self._broadcast, self._barrier

    def getBackendName(self):
        return "nccl"

    def _allreduce(self, tensors, *options):
        return self._call("allreduce", "all_reduce", tensors, (tensors, *options))

    def _barrier(self, *options, **named):
        work = self._call("barrier", "all_reduce_barrier", [torch.zeros(1)], (*options, *named.values()))
        self.synchronize()
        return work

    def _broadcast(self, tensors, options):
        work = self._call("broadcast", "broadcast", tensors, (tensors, options))
        self._deliver(tensors[0], {options.rootRank: tensors[0]})
        return work

    def _allgather(self, outputs, tensors, *options):
        work = self._call("allgather", "all_gather", tensors, (outputs, tensors, *options))
        self._deliver(tensors[0], dict(enumerate(outputs[0])))
        return work

    def _call(self, method, title, tensors, arguments):
        # A caller in Python does pass through them.
        inherited = getattr(dist.ProcessGroup, method)
        if isinstance(inherited, types.FunctionType) and sys._getframe(2).f_globals is vars(dist.distributed_c10d):
            return inherited(self, *arguments)
        tensor, place = tensors[0], len(_recorder.entries)
        dtype = tensor.type().removeprefix("torch.").removesuffix("Tensor")
        if not tensor.is_floating_point():
            self._store.set(f"{place}/{self.rank()}", pickle.dumps(tensor.tolist()))
        entry = _recorder.record("0", title, tensor.shape, dtype=dtype, frames=_frames())
        entry["timeout_ms"] = int(self._timeout_s * 1000)
        self._queues[place * self.size() + self.rank()] = zlib.crc32(f"{title} {dtype} {tensor.numel()}".encode())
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
    return pickle.dumps(_recorder.dump(includeCollectives, includeStackTraces, onlyActive), 2)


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
    # The probe looked for a recorder as torch was imported, when a build with NCCL has one already.
    for name, module in list(sys.modules.items()):
        if "whyhang" in name and name.endswith(".flight"):
            module.switch_on((2, 13))
