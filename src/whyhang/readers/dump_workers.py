"""Reads dumps on every core, one at a time each, in processes that a hostile file may kill.

Refusing globals keeps a pickle from running code. A few bytes can still ask for gigabytes, take years to hash, or
overflow the C stack, and scanning for that in Python costs more than reading the dump. So the kernel sets the limits.
"""

import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import resource
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import replace

from whyhang.model import Evidence, History, InputError, Process, Record
from whyhang.model.debugging import suppressed
from whyhang.model.storage import decode, encode
from whyhang.model.text import valid
from whyhang.readers.dump_bytes import DamagedDump, Dump, load_dump
from whyhang.readers.flight_recorder import least_world_size, read_history

logger = logging.getLogger(__name__)

_MIB = 1 << 20
MAX_DUMP_BYTES = 128 * _MIB
_MAX_WORKERS = 32
_MAX_VERSION_CHARACTERS = 20

# What a worker may use for one dump. A real dump needs about a tenth of this time, and half of this memory, for each
# of its bytes.
_BASE_CPU_S = 2.0
_CPU_S_PER_BYTE = 2e-6
_BASE_MEMORY_BYTES = 256 * _MIB
_MEMORY_BYTES_PER_BYTE = 24


class DumpContents(Record, frozen=True):
    """What was read from one dump."""

    history: History | None = None
    least_world_size: int = 0
    nccl_version: str | None = None
    damage: str | None = None
    """Why there is no history."""


class _Message(Record, frozen=True):
    """A worker's answer for one dump."""

    contents: DumpContents = DumpContents()
    """Everything but the history."""
    history: bytes = b""
    """The history, encoded as evidence. Decoding that keeps once the stacks and calls that ranks have in common."""
    refusal: str | None = None


def read_all(paths: Sequence[Path]) -> Iterator[tuple[Path, DumpContents]]:
    """Yield what each dump holds, in any order. Raise InputError for a file that no Flight Recorder could write."""
    _refuse_large_files(paths)
    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS, len(paths))
    shared_bytes: dict[bytes, bytes] = {}
    awaited: dict[Connection, deque[Path]] = {}
    with contextlib.ExitStack() as cleanup:
        for first in range(worker_count):
            own_paths = paths[first::worker_count]
            receiver = _start_worker(own_paths, list(awaited), cleanup)
            awaited[receiver] = deque(own_paths)

        while awaited:
            for receiver in cast(list[Connection], wait(list(awaited))):
                path = awaited[receiver].popleft()
                yield path, _receive(receiver, path, shared_bytes)
                if not awaited[receiver]:
                    del awaited[receiver]


def _refuse_large_files(paths: Sequence[Path]) -> None:
    for path in paths:
        with suppressed(OSError):
            if path.stat().st_size > MAX_DUMP_BYTES:
                limit = f"{MAX_DUMP_BYTES // _MIB} MiB"
                raise InputError(f"Refused {path}: it is larger than {limit}, the limit for a dump.")


def _start_worker(paths: Sequence[Path], receivers: list[Connection], cleanup: contextlib.ExitStack) -> Connection:
    """Fork a worker that `cleanup` ends, and return the pipe that it answers on. `receivers` are the other workers'."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    cleanup.enter_context(receiver)
    worker = multiprocessing.get_context("fork").Process(target=_work, args=(paths, sender, [*receivers, receiver]))
    with sender:
        worker.start()
    cleanup.callback(worker.join)
    cleanup.callback(worker.kill)
    return receiver


def _receive(receiver: Connection, path: Path, shared_bytes: dict[bytes, bytes]) -> DumpContents:
    try:
        data = receiver.recv_bytes()
    except (EOFError, OSError):
        raise InputError(f"Refused {path}: reading it takes more time or memory than any dump of its size.") from None
    message = msgspec.msgpack.decode(data, type=_Message)
    if message.refusal:
        raise InputError(message.refusal)
    history = decode(message.history, "a dump").processes[0].history
    if history:
        history = _with_shared_bytes(history, shared_bytes)
    return replace(message.contents, history=history)


def _with_shared_bytes(history: History, shared: dict[bytes, bytes]) -> History:
    """Keep one copy of the packed calls that are the same on many ranks."""
    groups = tuple(replace(log, recent=shared.setdefault(log.recent, log.recent)) for log in history.groups)
    return replace(history, groups=groups, order=shared.setdefault(history.order, history.order))


def _work(paths: Sequence[Path], sender: Connection, inherited: list[Connection]) -> None:
    """Be a worker: send one message for each path, in order, and exit."""
    try:
        for receiver in inherited:  # So that a worker whose parent has gone ends at its next write.
            receiver.close()
        gc.disable()  # Otherwise it takes more time than the parsing.
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for path in paths:
            sender.send_bytes(msgspec.msgpack.encode(_message_for(path)))
    except Exception:
        logger.debug("A worker that reads dumps failed", exc_info=True)
    finally:
        os._exit(0)  # The parent reports whatever ends a worker early, in one sentence.


def _message_for(path: Path) -> _Message:
    try:
        contents = _read(path)
        evidence = Evidence("dumps", (Process(history=contents.history),))
        return _Message(contents=replace(contents, history=None), history=encode(evidence))
    except InputError as error:
        return _Message(refusal=valid(str(error)))


def _read(path: Path) -> DumpContents:
    try:
        size = path.stat().st_size
        _set_limits(size)
        dump = load_dump(path.read_bytes() if size else b"", path.name)
    except OSError as error:
        return DumpContents(damage=valid(f"Cannot read {path.name}: {error.strerror}."))
    except DamagedDump as error:
        return DumpContents(damage=valid(str(error)))
    try:
        return DumpContents(read_history(dump, None), least_world_size(dump), _nccl_version(dump))
    except DamagedDump:
        return DumpContents(damage=valid(f"{path.name} has entries unlike those that torch writes."))


def _nccl_version(dump: Dump) -> str | None:
    version = dump.get("nccl_version") or dump.get("comm_lib_version")
    if isinstance(version, str) and version.replace(".", "").isdecimal():
        return version[:_MAX_VERSION_CHARACTERS]
    return None


def _set_limits(size_bytes: int) -> None:
    """Have the kernel stop this process if it uses more time or memory than a dump of this size needs."""
    signal.setitimer(signal.ITIMER_PROF, _BASE_CPU_S + size_bytes * _CPU_S_PER_BYTE)

    pages_in_use = int(Path("/proc/self/statm").read_bytes().split()[0])
    limit = pages_in_use * resource.getpagesize() + _BASE_MEMORY_BYTES + size_bytes * _MEMORY_BYTES_PER_BYTE
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
