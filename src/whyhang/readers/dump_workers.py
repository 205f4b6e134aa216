"""Reads dumps on every core, one at a time each, in processes that a hostile file may kill.

Refusing globals keeps a pickle from running code. A few bytes can still ask for gigabytes, take years to hash, or
overflow the C stack, and scanning for that in Python costs more than reading the dump. So the kernel sets the limits.
"""

import contextlib
import faulthandler
import gc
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
from whyhang.model.storage import decode, encode
from whyhang.model.text import valid
from whyhang.readers.dump_bytes import DamagedDump, load_dump
from whyhang.readers.flight_recorder import least_world_size, read_history

MAX_DUMP_BYTES = 128 << 20
_MAX_WORKERS = 32
_CPU_S, _CPU_S_PER_BYTE = 2.0, 2e-6
_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 24
"""A real dump needs about a tenth of this time, and half of this memory, for each byte."""


class Reading(Record, frozen=True):
    history: History | None = None
    least_world_size: int = 0
    nccl_version: str | None = None
    damage: str | None = None
    """Why there is no history."""


class _Message(Record, frozen=True):
    reading: Reading = Reading()
    history: bytes = b""
    """As evidence, whose decoding keeps once the stacks and the calls that ranks have in common."""
    refusal: str | None = None


def read_all(paths: Sequence[Path]) -> Iterator[tuple[Path, Reading]]:
    """In any order. Raises InputError for a file that no Flight Recorder could have written."""
    for path in paths:
        with contextlib.suppress(OSError):
            if path.stat().st_size > MAX_DUMP_BYTES:
                raise InputError(f"Refused {path}: it is larger than {MAX_DUMP_BYTES >> 20} MiB, the limit for a dump.")
    count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS, len(paths))
    shared: dict[bytes, bytes] = {}
    inboxes: dict[Connection, deque[Path]] = {}
    with contextlib.ExitStack() as cleanup:
        for share in (paths[start::count] for start in range(count)):
            receiver, sender = multiprocessing.Pipe(duplex=False)
            inboxes[cleanup.enter_context(receiver)] = deque(share)
            worker = multiprocessing.get_context("fork").Process(target=_work, args=(share, sender, list(inboxes)))
            with sender:
                worker.start()
            cleanup.callback(worker.join)
            cleanup.callback(worker.kill)
        while inboxes:
            for receiver in cast(list[Connection], wait(list(inboxes))):
                inbox = inboxes[receiver]
                path = inbox.popleft()
                try:
                    yield path, _open(receiver.recv_bytes(), shared)
                except (EOFError, OSError):
                    raise InputError(
                        f"Refused {path}: reading it takes more time or memory than any dump of its size."
                    ) from None
                if not inbox:
                    del inboxes[receiver]


def _open(data: bytes, shared: dict[bytes, bytes]) -> Reading:
    message = msgspec.msgpack.decode(data, type=_Message)
    if message.refusal:
        raise InputError(message.refusal)
    history = decode(message.history, "a dump").processes[0].history
    if history:
        groups = tuple(replace(log, recent=shared.setdefault(log.recent, log.recent)) for log in history.groups)
        history = replace(history, groups=groups, order=shared.setdefault(history.order, history.order))
    return replace(message.reading, history=history)


def _work(paths: Sequence[Path], sender: Connection, inherited: list[Connection]) -> None:
    try:
        for receiver in inherited:  # So that a worker whose parent has gone ends at its next write.
            receiver.close()
        gc.disable()  # Otherwise it takes more time than the parsing.
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for path in paths:
            try:
                reading = _read(path)
                evidence = Evidence("dumps", (Process(history=reading.history),))
                message = _Message(replace(reading, history=None), encode(evidence))
            except InputError as error:
                message = _Message(refusal=valid(str(error)))
            sender.send_bytes(msgspec.msgpack.encode(message))
    finally:
        os._exit(0)  # The parent reports whatever ends a worker early, in one sentence.


def _read(path: Path) -> Reading:
    try:
        size = path.stat().st_size
        _allow(size)
        dump = load_dump(path.read_bytes() if size else b"", path.name)
    except OSError as error:
        return Reading(damage=valid(f"Cannot read {path.name}: {error.strerror}."))
    except DamagedDump as error:
        return Reading(damage=valid(str(error)))
    try:
        version = dump.get("nccl_version") or dump.get("comm_lib_version")
        known = isinstance(version, str) and version.replace(".", "").isdecimal()
        return Reading(read_history(dump, None), least_world_size(dump), str(version)[:20] if known else None)
    except DamagedDump:
        return Reading(damage=valid(f"{path.name} has entries unlike those that torch writes."))


def _allow(size: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, _CPU_S + size * _CPU_S_PER_BYTE)
    in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    wanted, hard = in_use + _MEMORY + size * _MEMORY_PER_BYTE, resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
