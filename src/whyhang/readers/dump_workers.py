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
from typing import TypeVar, cast

import msgspec
from msgspec.structs import replace

from whyhang.model.code import Stack
from whyhang.model.errors import InputError
from whyhang.model.history import Call, History
from whyhang.model.record import Record
from whyhang.readers.flight_recorder import DamagedDump, least_world_size, load_dump, read_history

MAX_DUMP_BYTES = 128 << 20
_MAX_WORKERS = 32
_CPU_S, _CPU_S_PER_BYTE = 2.0, 2e-6
_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 24
"""A real dump needs about a tenth of this time, and half of this memory, for each byte."""

_T = TypeVar("_T")


class Reading(Record, frozen=True):
    history: History | None = None
    least_world_size: int = 0
    nccl_version: str | None = None
    damage: str | None = None
    """Why there is no history."""


class _Message(Record, frozen=True):
    """A worker sends each stack once, and a table of calls only when it differs from the one before."""

    reading: Reading = Reading()
    new_stacks: tuple[Stack, ...] = ()
    calls: tuple[tuple[Call, int], ...] | None = None
    """Without stacks, each with the number of its own."""
    pending_calls: tuple[tuple[Call, int], ...] = ()
    refusal: str | None = None


def read_all(paths: Sequence[Path]) -> Iterator[tuple[Path, Reading]]:
    """In any order. Raises InputError for a file that no Flight Recorder could have written."""
    for path in paths:
        with contextlib.suppress(OSError):
            if path.stat().st_size > MAX_DUMP_BYTES:
                raise InputError(f"Refused {path}: it is larger than {MAX_DUMP_BYTES >> 20} MiB, the limit for a dump.")
    count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS, len(paths))
    shared: dict[object, object] = {}
    inboxes: dict[Connection, _Inbox] = {}
    with contextlib.ExitStack() as cleanup:
        for share in (paths[start::count] for start in range(count)):
            receiver, sender = multiprocessing.Pipe(duplex=False)
            inboxes[cleanup.enter_context(receiver)] = _Inbox(share, shared)
            worker = multiprocessing.get_context("fork").Process(target=_work, args=(share, sender, list(inboxes)))
            with sender:
                worker.start()
            cleanup.callback(worker.join)
            cleanup.callback(worker.kill)
        while inboxes:
            for receiver in cast(list[Connection], wait(list(inboxes))):
                inbox = inboxes[receiver]
                path = inbox.awaited.popleft()
                try:
                    yield path, inbox.open(receiver.recv_bytes())
                except (EOFError, OSError):
                    raise InputError(
                        f"Refused {path}: reading it takes more time or memory than any dump of its size."
                    ) from None
                if not inbox.awaited:
                    del inboxes[receiver]


class _Inbox:
    """Rebuilds one worker's readings, so that what is equal between ranks is kept once."""

    def __init__(self, awaited: Sequence[Path], shared: dict[object, object]) -> None:
        self.awaited = deque(awaited)
        self._shared = shared
        self._stacks: list[Stack] = []
        self._calls: tuple[Call, ...] = ()

    def open(self, data: bytes) -> Reading:
        message = msgspec.msgpack.decode(data, type=_Message)
        if message.refusal:
            raise InputError(message.refusal)
        history = message.reading.history
        if history is None:
            return message.reading
        self._stacks += (self._once(tuple(map(self._once, stack))) for stack in message.new_stacks)
        if message.calls is not None:
            self._calls = self._once(tuple(map(self._call, message.calls)))
        groups = tuple(
            self._once(replace(log, recent=self._once(log.recent), ranks=self._once(log.ranks)))
            for log in history.groups
        )
        calls = map(self._call, message.pending_calls)
        pending = tuple(replace(waiting, call=call) for waiting, call in zip(history.pending, calls, strict=True))
        whole = replace(history, calls=self._calls, groups=groups, pending=pending, order=self._once(history.order))
        return replace(message.reading, history=whole)

    def _call(self, sent: tuple[Call, int]) -> Call:
        return self._once(replace(sent[0], stack=self._stacks[sent[1]]))

    def _once(self, value: _T) -> _T:
        return cast(_T, self._shared.setdefault(value, value))


class _Outbox:
    def __init__(self) -> None:
        self._numbers: dict[Stack, int] = {}
        self._calls: tuple[Call, ...] = ()

    def pack(self, reading: Reading) -> _Message:
        history = reading.history
        if history is None:
            return _Message(reading)
        new_stacks: list[Stack] = []

        def split(call: Call) -> tuple[Call, int]:
            known = len(self._numbers)
            number = self._numbers.setdefault(call.stack, known)
            if number == known:
                new_stacks.append(call.stack)
            return replace(call, stack=()), number

        calls = None if history.calls == self._calls else tuple(map(split, history.calls))
        self._calls = history.calls
        pending_calls = tuple(split(waiting.call) for waiting in history.pending)
        pending = tuple(replace(waiting, call=Call("")) for waiting in history.pending)
        bare = replace(reading, history=replace(history, calls=(), pending=pending))
        return _Message(bare, tuple(new_stacks), calls, pending_calls)


def _work(paths: Sequence[Path], sender: Connection, inherited: list[Connection]) -> None:
    try:
        for receiver in inherited:  # So that a worker whose parent has gone ends at its next write.
            receiver.close()
        gc.disable()  # Otherwise it takes more time than the parsing.
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        outbox = _Outbox()
        for path in paths:
            try:
                message = outbox.pack(_read(path))
            except InputError as error:
                message = _Message(refusal=_printable(error))
            sender.send_bytes(msgspec.msgpack.encode(message))
    finally:
        os._exit(0)  # The parent reports whatever ends a worker early, in one sentence.


def _read(path: Path) -> Reading:
    try:
        size = path.stat().st_size
        _allow(size)
        dump = load_dump(path.read_bytes() if size else b"", path.name)
    except OSError as error:
        return Reading(damage=_printable(f"Cannot read {path.name}: {error.strerror}."))
    except DamagedDump as error:
        return Reading(damage=_printable(error))
    try:
        version = dump.get("nccl_version") or dump.get("comm_lib_version")
        known = isinstance(version, str) and version.replace(".", "").isdecimal()
        return Reading(read_history(dump, None), least_world_size(dump), str(version)[:20] if known else None)
    except DamagedDump:
        return Reading(damage=_printable(f"{path.name} has entries unlike those that torch writes."))


def _allow(size: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, _CPU_S + size * _CPU_S_PER_BYTE)
    in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    wanted, hard = in_use + _MEMORY + size * _MEMORY_PER_BYTE, resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


def _printable(message: object) -> str:
    """A file's name need not be UTF-8."""
    return str(message).encode(errors="replace").decode()
